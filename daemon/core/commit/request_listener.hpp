#pragma once

#include <set>

#include "daemon/core/base/ring.hpp"
#include "store/commit/joint.hpp"

namespace ckptd {

// Answers the other ranks' calls: it owes the snapshots that this ring holds, and gives up the checkpoints
// that this rank can never deliver.
class RequestListener {
 public:
  RequestListener(const Services& services, Ring& ring)
      : services_(services), ring_(ring), strand_(services) {}

  // `is_past(id)` says whether the trainer can no longer capture that snapshot.
  void poll(const std::shared_ptr<Disk>& disk, std::uint32_t rank, const std::set<std::uint32_t>& attempts,
            std::function<bool(const CheckpointId&)> is_past);
  [[nodiscard]] bool is_working() const { return strand_.size() > 0; }

 private:
  bool owe(const PersistRequest& call);

  const Services& services_;
  Ring& ring_;
  std::vector<PersistRequest> answered_;
  double polled_at_s_ = 0;
  Strand strand_;
};

}  // namespace ckptd
