#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ckptd/info.hpp"
#include "common/os/process.hpp"
#include "common/os/system.hpp"
#include "exchange/options.hpp"
#include "exchange/source.hpp"
#include "store/disk/disk.hpp"

namespace ckptd::exchange {

struct Imported {
  CheckpointInfo info;
  std::size_t tensors = 0;
  std::string under;                        // the path in the state; empty for its root
  std::map<std::string, std::string> tied;  // each further path of a tensor, with its first
};

// What a simulation stands in for.
struct ImportHost {
  std::shared_ptr<Disk> disk;  // null: the directory's own
  ProcessId process = ProcessId::self();
  std::function<double()> wall_s = wall_seconds;
};

// Commits the source as the only checkpoint of a new attempt, and makes the run if there is none.
// A failure before the commit leaves the run with the checkpoints that it had, or takes it away again.
Imported import_source(const std::string& directory, Source& source, const ImportOptions& options,
                       const OnProgress& on_progress, const ImportHost& host = {});

}  // namespace ckptd::exchange
