#include "daemon/core/run/ring_keeper.hpp"

#include <poll.h>

#include "store/format/locks.hpp"

namespace ckptd {
namespace {

// Stands in for a trainer that was connected to the last daemon, until it connects again or dies.
class AbsentTrainer final : public Peer {
 public:
  AbsentTrainer(const Services& services, ProcessId process, std::shared_ptr<const Fd> pidfd)
      : services_(services),
        process_(std::move(process)),
        pidfd_(std::move(pidfd)),
        since_s_(services.now_s()) {}

  void send(protocol::Message /*message*/) override {}
  void watch(const ProcessId& /*process*/, Fd /*pidfd*/) override {}

  [[nodiscard]] bool is_gone() const override {
    if (pidfd_) {
      pollfd entry{pidfd_->get(), POLLIN, 0};
      return ::poll(&entry, 1, 0) > 0;
    }
    // A process that cannot be seen from here is taken for dead if it has not connected within a lease.
    return !process_.alive().value_or(services_.now_s() - since_s_ < kLeaseLapse_s);
  }

 private:
  const Services& services_;
  ProcessId process_;
  std::shared_ptr<const Fd> pidfd_;
  double since_s_;
};

}  // namespace

RingKeeper::RingKeeper(const Services& services, std::uint64_t ring_key, DirectoryId directory,
                       const Ring& ring, const RunTarget& target, const TrainerLink& trainer)
    : services_(services),
      ring_(ring),
      target_(target),
      trainer_(trainer),
      note_{.key = ring_key, .device = directory.device, .inode = directory.inode} {}

void RingKeeper::set_request(const protocol::Open& request, std::shared_ptr<const Fd> pidfd) {
  note_.request = request;
  note_.request.settings = "null";  // they may be large, and a recovered run does not need them
  pidfd_ = std::move(pidfd);
}

void RingKeeper::keep(bool owes_uploads) {
  if (!services_.keep_ring || !target_.directory) return;
  using Trainer = KeptRing::Trainer;
  const bool attached = trainer_.is_present();
  note_.id = target_.id;
  if (!target_.is_copy()) note_.request.path = target_.disk->root();
  note_.request.resume = trainer_.attempt();
  note_.deleting_attempt = target_.deleting_attempt;
  note_.trainer = attached ? Trainer::attached : trainer_.has_crashed() ? Trainer::crashed : Trainer::closed;
  kept_for_uploads_ = owes_uploads;
  services_.keep_ring(
      {note_, target_.directory, attached ? pidfd_ : nullptr, ring_.descriptors(), owes_uploads});
}

void recover_trainer(TrainerLink& trainer, const KeptRing& kept, const Services& services) {
  const ProcessId& process = kept.note.request.process;
  if (kept.note.trainer == KeptRing::Trainer::attached) {
    trainer.recover(TrainerLink::Stage::awaited, process,
                    std::make_shared<AbsentTrainer>(services, process, kept.pidfd));
  } else {
    const bool crashed = kept.note.trainer == KeptRing::Trainer::crashed;
    trainer.recover(crashed ? TrainerLink::Stage::crashed : TrainerLink::Stage::closed, process, nullptr);
  }
}

}  // namespace ckptd
