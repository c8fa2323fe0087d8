#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "common/os/mutex.hpp"
#include "daemon/core/base/run_target.hpp"
#include "remote/backlog.hpp"

namespace ckptd {

// The checkpoints that are still to be uploaded. It is all that uploads and local retention share, so no
// write waits for the remote. Any thread may use it, and the mutex is never held during I/O.
class UploadBacklog {
 public:
  struct Summary {
    remote::Backlog backlog;
    std::uint64_t dropped = 0;  // checkpoints that retention removed before they were uploaded
  };

  // Takes what the uploader has found, and the checkpoint that it now begins to upload.
  void set_plan(const remote::Backlog& backlog, const std::optional<CheckpointId>& under_way);
  // For when the remote cannot be listed: goes by the catalog instead. It reads the disk.
  void plan_from_catalog(const RunTarget& target, const std::set<CheckpointId>& corrupt);
  // The local checkpoints that are too damaged to upload.
  void set_corrupt(std::set<CheckpointId> ids);

  // Takes what still waits out of retention's `removals`, up to remote.max_backlog. It reads the disk.
  void defer_removals(const RunTarget& target, const History& history, std::vector<CheckpointId>& removals);
  // Whether a removal has been deferred since the last call.
  bool take_deferred();

  [[nodiscard]] Summary summary() const;

 private:
  mutable Mutex mutex_;
  remote::Backlog backlog_ CKPTD_GUARDED_BY(mutex_);
  std::optional<CheckpointId> under_way_ CKPTD_GUARDED_BY(mutex_);
  std::set<CheckpointId> corrupt_ CKPTD_GUARDED_BY(mutex_);
  bool has_deferred_ CKPTD_GUARDED_BY(mutex_) = false;
  std::uint64_t dropped_ CKPTD_GUARDED_BY(mutex_) = 0;
};

}  // namespace ckptd
