#pragma once

#include <functional>
#include <memory>
#include <set>

#include "daemon/core/base/run_target.hpp"
#include "daemon/core/base/strand.hpp"
#include "daemon/core/base/trainer_link.hpp"
#include "daemon/core/commit/persister.hpp"
#include "daemon/core/run/run_lease.hpp"

namespace ckptd {

// Keeps a rank's lease on disk in step with its trainer and with what the daemon still has to write. All work
// on the RunLease goes through it, and runs in the background in the order in which it came.
class LeaseKeeper {
 public:
  using LeaseWork = std::function<void(RunLease&)>;

  LeaseKeeper(const Services& services, const RunTarget& target, const TrainerLink& trainer,
              const Persister& persister)
      : services_(services), target_(target), trainer_(trainer), persister_(persister), strand_(services) {}

  // Ends the last trainer's lease, and then runs `claim` on the next one. Throws when too much is queued.
  void hand_over(std::shared_ptr<RunLease> next, LeaseWork claim, Completion completion);
  // After a recovery: runs `first`, and then takes back the last daemon's lease, unless `lease` is null.
  void take_back(std::shared_ptr<RunLease> lease, Work first, Completion completion);
  // For the requests of a trainer that has the run open. Throws when too much is queued.
  void submit(LeaseWork work, Completion completion);
  // For work that needs no lease, but must keep its order with what does.
  void queue(Work work, Completion completion) { strand_.push(std::move(work), std::move(completion)); }
  // Calls back once all that is queued by now has run.
  void after_queued(std::function<void()> done);

  // Writes the lease if its state has changed or a renewal is due, and releases it once nothing needs it.
  // A release that the disk could not record is tried again, until the daemon is `exiting`.
  void advance(bool exiting = false);
  // Makes the next `advance` renew it.
  void renew_soon() { renewal_requested_ = true; }
  // What each renewal shows to those who wait for this rank.
  void set_progress(std::uint64_t progress) { progress_ = progress; }

  // Whether work is queued, or the lease is no longer needed and has yet to be released.
  [[nodiscard]] bool is_working() const;

 private:
  void check_room() const;
  void renew(const std::shared_ptr<RunLease>& lease, Attempt::State state,
             const std::set<std::uint32_t>& awaited);
  [[nodiscard]] Attempt::State ending() const;
  [[nodiscard]] Attempt::State wanted_state(bool is_awaited) const;
  [[nodiscard]] bool is_renewal_due(const std::set<std::uint32_t>& awaited) const;

  const Services& services_;
  const RunTarget& target_;
  const TrainerLink& trainer_;
  const Persister& persister_;
  std::shared_ptr<RunLease> lease_;       // null once released; its methods are called on the strand only
  std::shared_ptr<RunLease> unrecorded_;  // released, but writing that has failed
  double released_at_s_ = 0;
  // These three are as of the last renewal.
  Attempt::State state_ = Attempt::State::closed;
  std::set<std::uint32_t> awaited_attempts_;
  double renewed_at_s_ = 0;
  bool renewal_requested_ = false;
  std::uint64_t progress_ = 0;
  Strand strand_;
};

}  // namespace ckptd
