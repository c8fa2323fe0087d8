#pragma once

#include <memory>
#include <string>

#include "common/os/fd.hpp"
#include "common/state/checkpoint_id.hpp"
#include "daemon/core/base/config.hpp"

namespace ckptd {

// A new checkpoint, and what its run wants done about it.
struct CommitEvent {
  std::shared_ptr<const Fd> directory;
  std::string path;  // of the run, as its trainer knows it
  std::string run_id;
  CheckpointId id;
  std::uint32_t umask = 0;
  Config::Hooks hooks;
};

}  // namespace ckptd
