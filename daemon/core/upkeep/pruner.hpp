#pragma once

#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "daemon/core/base/services.hpp"
#include "daemon/core/upkeep/deleter.hpp"

namespace ckptd {

// Remembers what is to be deleted from a run's directory. Deleting and writing take the same lock, so the
// Persister decides when it happens: after each commit, and between writes when `is_due`.
class Pruner {
 public:
  Pruner(const Services& services, const RunTarget& target) : services_(services), target_(target) {}

  // From now on, what waits in this backlog is kept. Null for a run without a remote.
  void set_backlog(std::shared_ptr<UploadBacklog> backlog) { backlog_ = std::move(backlog); }
  void request_removal(const std::vector<CheckpointId>& ids) { unwanted_.insert(ids.begin(), ids.end()); }
  void request_retention() { retention_due_ = true; }
  [[nodiscard]] bool is_due() const { return retention_due_ || !unwanted_.empty(); }

  // Carries out the requests and frees space, in the background. `pacer` must live until `done` is called.
  void tidy(Pacer& pacer, std::function<void()> done);
  // For a write that applies retention right after its commit.
  [[nodiscard]] Deleter deleter() const { return {target_, backlog_}; }
  // For an attempt that is about to begin saving, and so to delete.
  [[nodiscard]] Deleter deleter_of(std::uint32_t attempt) const {
    RunTarget target = target_;
    target.deleting_attempt = attempt;
    return {std::move(target), backlog_};
  }

 private:
  const Services& services_;
  const RunTarget& target_;
  std::shared_ptr<UploadBacklog> backlog_;
  std::set<CheckpointId> unwanted_;
  std::set<CheckpointId> deferred_;  // unwanted too, but they had yet to be uploaded at the last try
  bool retention_due_ = false;
};

}  // namespace ckptd
