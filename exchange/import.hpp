#pragma once

#include <map>
#include <string>
#include <vector>

#include "ckptd/info.hpp"
#include "exchange/options.hpp"
#include "exchange/source.hpp"

namespace ckptd::exchange {

struct Imported {
  CheckpointInfo info;
  std::size_t tensors = 0;
  std::string under;                        // the path in the state; empty for its root
  std::map<std::string, std::string> tied;  // each further path of a tensor, with its first
};

// Commits the source as the only checkpoint of a new attempt, and makes the run if there is none.
// After a failure the run has the checkpoints that it had, or is gone again.
Imported import_source(const std::string& directory, Source& source, const ImportOptions& options,
                       const OnProgress& on_progress);

}  // namespace ckptd::exchange
