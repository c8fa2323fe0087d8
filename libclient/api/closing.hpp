#pragma once

#include "libclient/capture/saver.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

enum class Closing : std::uint8_t {
  together,
  alone,    // as while an exception is handled: the other ranks may never make this call
  abandon,  // alone, and the daemon is left to upload, so that the traceback and the restart need not wait
};

struct ClosingRun {
  Disk& disk;
  Session& session;
  const Group& group;
  Saver& saver;
  Peers& peers;
  const Warn& warn;
  bool has_remote;
};

// Has the newest snapshot written and uploaded, and gives up the run. The session is shut even if it throws.
void close_run(const ClosingRun& run, Closing how, const std::optional<CheckpointId>& finished_at);

}  // namespace ckptd
