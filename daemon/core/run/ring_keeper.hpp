#pragma once

// How a ring passes from one daemon to the next.

#include <cstdint>
#include <memory>

#include "daemon/core/base/kept_ring.hpp"
#include "daemon/core/base/ring.hpp"
#include "daemon/core/base/run_target.hpp"
#include "daemon/core/base/trainer_link.hpp"

namespace ckptd {

// Hands one ring, and all that a later daemon needs to take it over, to Services::keep_ring.
class RingKeeper {
 public:
  RingKeeper(const Services& services, std::uint64_t ring_key, DirectoryId directory, const Ring& ring,
             const RunTarget& target, const TrainerLink& trainer);

  // Takes the request with which the run has been opened. `pidfd` may be null.
  void set_request(const protocol::Open& request, std::shared_ptr<const Fd> pidfd);
  [[nodiscard]] const protocol::Open& request() const { return note_.request; }

  // To be called after each change of the slots, the trainer or the attempt. With `owes_uploads` the run is
  // kept even without slots, so that the next daemon goes on uploading.
  void keep(bool owes_uploads);
  // For a recovered run, which the last daemon may have kept for that reason.
  void assume_kept_for_uploads() { kept_for_uploads_ = true; }
  [[nodiscard]] bool is_kept_for_uploads() const { return kept_for_uploads_; }

 private:
  const Services& services_;
  const Ring& ring_;
  const RunTarget& target_;
  const TrainerLink& trainer_;
  KeptRing::Note note_;
  std::shared_ptr<const Fd> pidfd_;
  bool kept_for_uploads_ = false;
};

// Sets a new link to what the last daemon knew of the trainer.
void recover_trainer(TrainerLink& trainer, const KeptRing& kept, const Services& services);

}  // namespace ckptd
