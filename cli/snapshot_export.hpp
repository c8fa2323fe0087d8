#pragma once

#include <optional>

#include "exchange/export.hpp"

namespace ckptd::cli {

struct ExportedSnapshot {
  Record record;  // only its id, metadata and health
  exchange::Exported exported;
};

// Exports the run's newest snapshot from this node's memory. Empty if none is newer than its checkpoints, or
// the node lacks some rank's part, of which it warns.
std::optional<ExportedSnapshot> export_snapshot(Disk& disk, exchange::ExportOptions options);

}  // namespace ckptd::cli
