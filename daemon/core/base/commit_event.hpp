#pragma once

#include <memory>
#include <string>

#include "common/os/fd.hpp"
#include "common/state/checkpoint_id.hpp"
#include "daemon/core/base/config.hpp"

namespace ckptd {

// A new checkpoint, with what is needed to run its on_commit command.
struct CommitEvent {
  std::shared_ptr<const Fd> directory;
  std::string path;  // of the run, as its trainer knows it
  std::string run_id;
  CheckpointId id;
  std::uint32_t umask = 0;
  Config::Hooks hooks;
};

}  // namespace ckptd
