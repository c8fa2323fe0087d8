#pragma once

// Reads what a run has committed. It writes nothing but marks, and is safe beside a live job.

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "store/disk.hpp"
#include "store/manifest.hpp"
#include "store/record.hpp"

namespace ckptd {

struct Entry {
  Record record;
  Marks marks;

  [[nodiscard]] bool temporary() const { return record.temporary && !marks.regular; }
  [[nodiscard]] bool protect() const { return record.protect || marks.protect; }
};

struct History {
  std::map<CheckpointId, Entry> entries;
  std::map<CheckpointId, std::string> damaged;  // committed, but the record is lost; with the fault
  std::vector<CheckpointId> unfinished;         // being written or removed, or left by a crash

  static History read(Disk& disk);
};

// How "best" is judged.
struct Ranking {
  std::string metric = "loss";
  bool maximize = false;
};

// The healthy checkpoints that have a finite value of the metric, best first; the newer wins a tie.
std::vector<CheckpointId> ranked(const std::map<CheckpointId, Entry>& entries, const Ranking& ranking);

// Every checkpoint's directory, committed or not, oldest first.
std::vector<CheckpointId> list_checkpoints(Disk& disk);

// Empty when the checkpoint is not committed. Throws CorruptCheckpoint when its record is damaged or lost.
std::optional<Record> read_record(Disk& disk, const CheckpointId& id);

// The newest readable record that `accept` takes, without reading the older ones.
std::optional<Record> newest_record(Disk& disk, const std::function<bool(const Record&)>& accept = {});

// Whether anything was ever committed and not removed, damaged or not.
bool holds_checkpoints(Disk& disk);

// Throws CorruptCheckpoint unless the manifest is the one that the record names.
Manifest read_manifest(Disk& disk, const Record& record, std::uint32_t rank = 0);

inline constexpr const char* kPinMark = "pinned";
inline constexpr const char* kRegularMark = "regular";
inline constexpr const char* kProtectMark = "protected";
Marks read_marks(Disk& disk, const CheckpointId& id);
std::map<CheckpointId, Marks> read_all_marks(Disk& disk);
// Durable on return.
void set_mark(Disk& disk, const CheckpointId& id, const char* mark, bool on);
// Throws when the checkpoint is not there. Once it returns, retention cannot be about to remove it.
void set_pinned(Disk& disk, const CheckpointId& id, bool pinned);

// Packs in which some reader found damage. No new checkpoint refers to them.
std::set<std::string> damaged_packs(Disk& disk);
void mark_damaged(Disk& disk, const std::string& pack);

// Whether a tensor that is finite in `baseline` is among `nonfinite_arrays`. Masks that always hold
// infinities are thus no sign of ruin.
bool newly_nonfinite(const Description& description, const std::vector<std::uint32_t>& nonfinite_arrays,
                     const Manifest& baseline);

}  // namespace ckptd
