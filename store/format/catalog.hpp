#pragma once

// What a run's remote held when it was last listed. It lies in the run's directory, so that ranks, retention
// and `ckpt` need no network to know.

#include "store/format/history.hpp"

namespace ckptd {

struct Catalog {
  std::string url;  // without credentials
  std::string run_id;
  Retention retention;  // as last applied to the remote
  std::uint64_t max_backlog = 0;
  std::string run_file;  // the text of the remote's run.json
  std::map<CheckpointId, Entry> whole;
  std::map<CheckpointId, std::string> damaged;         // with the fault
  std::map<CheckpointId, std::uint64_t> record_bytes;  // of the whole ones, as they are stored

  // Throws CorruptCheckpoint, naming `label`.
  static Catalog parse(std::string_view bytes, std::string_view label);
  [[nodiscard]] std::string serialize() const;

  // With the remote's own marks. Empty when there is none, or it is damaged.
  static std::optional<Catalog> read_as_listed(Disk& disk);
  // The same after `apply_local_notes`.
  static std::optional<Catalog> read(Disk& disk);
  void write(Disk& disk) const;

  // Leaves out what is to be removed from the remote, and replaces the remote's pins with the local ones.
  void apply_local_notes(Disk& disk);
  [[nodiscard]] bool holds(const CheckpointId& id) const {
    return whole.contains(id) || damaged.contains(id);
  }
};

// Notes are empty files, remote/SUBJECT.NOTE.
inline constexpr const char* kDroppedNote = "dropped";  // a checkpoint that is to leave the remote
inline constexpr const char* kSharesDroppedNote =
    "shares-dropped";                                   // the same, where nodes have their own disks
inline constexpr const char* kDamagedNote = "damaged";  // a checkpoint whose remote copy is damaged
std::set<std::string> noted_subjects(Disk& disk, const char* note);
// Durable on return.
void set_note(Disk& disk, const std::string& subject, const char* note, bool on);

// Adds the checkpoints that only the remote has.
std::map<CheckpointId, Entry> with_remote(std::map<CheckpointId, Entry> local, const Catalog& catalog);

}  // namespace ckptd
