#pragma once

#include <optional>
#include <string>

#include "store/format/history.hpp"

namespace ckptd {

// run.json.
struct RunFile {
  std::string id;
  std::string uuid;
  double created = 0;
  Value settings;
  Retention retention;  // as last configured, for `ckpt prune` and for ranking without a daemon
  std::optional<CheckpointId> finished_at;

  // Throws CorruptCheckpoint, naming `label`.
  static RunFile parse(std::string_view text, std::string_view label);
  // Empty when there is none. Throws CorruptCheckpoint.
  static std::optional<RunFile> read(Disk& disk);
  // Makes the directory a run if it is not one yet.
  static RunFile read_or_create(Disk& disk, const std::string& id, const Retention& retention, double now);
  void write(Disk& disk) const;
  [[nodiscard]] std::string serialize() const;
};

Value optional_id_to_value(const std::optional<CheckpointId>& id);
std::optional<CheckpointId> optional_id_from(const Value& value);

}  // namespace ckptd
