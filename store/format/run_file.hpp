#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/format/history.hpp"

namespace ckptd {

// An empty file, which is in a new run's directory until `ckpt cp` has written all its checkpoints.
inline constexpr const char* kUnfinishedCopy = "unfinished-copy";

// run.json.
struct RunFile {
  std::string id;
  std::string uuid;
  double created = 0;
  Value settings;
  Retention retention;  // as last configured, for `ckpt prune` and for ranking without a daemon
  std::optional<CheckpointId> finished_at;
  // The UUIDs of the run that `ckpt cp` made this one from, and of the runs before that.
  std::vector<std::string> copied_from;
  Troubles troubles;

  // Throws CorruptCheckpoint, naming `label`.
  static RunFile parse(std::string_view text, std::string_view label);
  // Empty when there is none. Throws CorruptCheckpoint.
  static std::optional<RunFile> read(Disk& disk);
  // Makes the directory a run if it is not one yet. Given a `uuid`, it makes it a directory of that run, and
  // throws if it has checkpoints of another.
  static RunFile read_or_create(Disk& disk, const std::string& id, const Retention& retention, double now,
                                const std::string& uuid = {});
  // The file of a new run that is to hold copies of this one's checkpoints.
  [[nodiscard]] RunFile for_copy(const std::string& new_id, double now) const;
  void write(Disk& disk) const;
  [[nodiscard]] std::string serialize() const;
};

// None if run.json is missing or damaged, since the checkpoints do not need it.
Troubles read_troubles(Disk& disk);

Value optional_id_to_value(const std::optional<CheckpointId>& id);
std::optional<CheckpointId> optional_id_from(const Value& value);

}  // namespace ckptd
