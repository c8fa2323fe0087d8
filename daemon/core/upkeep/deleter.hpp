#pragma once

#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "daemon/core/base/run_target.hpp"
#include "daemon/core/upkeep/upload_backlog.hpp"

namespace ckptd {

// Removes checkpoints for one piece of background work. It does nothing unless this rank maintains the
// directory and no later attempt has taken over. Its failures are logged and not thrown: they only leave too
// much behind, which must not fail the commit that came before.
class Deleter {
 public:
  // `backlog` is null for a run without a remote.
  Deleter(RunTarget target, std::shared_ptr<UploadBacklog> backlog)
      : target_(std::move(target)), backlog_(std::move(backlog)) {}

  // Takes what retention does not keep out of the history. That is quick, since only `tidy` frees the space.
  void apply_retention() const;
  // The same, for a caller that holds the archive's lock.
  void apply_retention(Archive::Access& access) const;
  // Has the next `tidy` look for what the ranks have left of a checkpoint that was given up.
  void note_given_up() const;
  // Removes the `unwanted` checkpoints, and frees the space of all that have been removed. Returns those that
  // must be uploaded first, or that a failure kept it from removing.
  std::set<CheckpointId> tidy(std::set<CheckpointId> unwanted, bool with_retention, Pacer& pacer) const;
  // Applies retention and frees the space at once. Returns whether it removed a checkpoint.
  [[nodiscard]] bool free_space() const;

  // A copy for another thread than the writes'. It waits only briefly for one of those to end.
  [[nodiscard]] Deleter beside_writes() const;
  [[nodiscard]] const RunTarget& target() const { return target_; }

 private:
  void if_allowed(const std::function<void()>& work) const;
  std::vector<CheckpointId> plan(Archive::Access& access) const;
  std::set<CheckpointId> remove_or_defer(Archive::Access& access, std::vector<CheckpointId> ids) const;

  RunTarget target_;
  std::shared_ptr<UploadBacklog> backlog_;
};

}  // namespace ckptd
