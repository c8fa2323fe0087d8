#pragma once

#include <list>
#include <memory>

#include "daemon/core/base/run_target.hpp"
#include "daemon/core/base/trainer_link.hpp"
#include "remote/rclone.hpp"

namespace ckptd {

// The traffic between the remote and one of a job's several nodes: what its trainer asks for, and the uploads
// that rank 0's daemon asks for through a shared directory (remote/relay.hpp).
class NodeTransfers {
 public:
  NodeTransfers(const Services& services, const RunTarget& target, const TrainerLink& trainer)
      : services_(services), target_(target), trainer_(trainer) {}

  // Throws when the run has no remote here, or a path leads out of the run.
  void start(const protocol::Transfer& request, const Reply& reply);
  void cancel_requests();
  void advance(bool exiting);
  void abandon();

  [[nodiscard]] bool is_working() const { return !requests_.empty() || is_helping_; }
  [[nodiscard]] std::uint64_t beats() const;

 private:
  [[nodiscard]] bool may_be_asked_for_packs() const;

  const Services& services_;
  const RunTarget& target_;
  const TrainerLink& trainer_;
  std::list<remote::Monitor> requests_;
  remote::Monitor helper_;
  bool is_helping_ = false;
  double looked_at_s_ = 0;
  std::uint64_t served_token_ = 0;  // used by the running work only
};

}  // namespace ckptd
