#pragma once

#include <memory>
#include <string>

#include "common/os/fd.hpp"
#include "common/state/checkpoint_id.hpp"
#include "daemon/core/base/config.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

// A new checkpoint, with what is needed to run its on_commit command.
struct CommitEvent {
  std::shared_ptr<const Fd> directory;
  std::shared_ptr<const Disk> disk;  // which knows the run's path, also after a rename
  std::string opened_as;             // the path that its trainer gave
  std::string run_id;
  CheckpointId id;
  std::uint32_t umask = 0;
  Config::Hooks hooks;
};

}  // namespace ckptd
