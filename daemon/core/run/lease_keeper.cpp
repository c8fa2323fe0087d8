#include "daemon/core/run/lease_keeper.hpp"

#include <algorithm>

#include "common/os/assert.hpp"
#include "daemon/core/base/log.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kMostQueuedRequests = 64;
constexpr double kReleaseRetry_s = 1;

}  // namespace

void LeaseKeeper::check_room() const {
  if (strand_.size() >= kMostQueuedRequests)
    fail(ErrorCode::busy, "too many requests wait for this run's disk");
}

void LeaseKeeper::hand_over(std::shared_ptr<RunLease> next, LeaseWork claim, Completion completion) {
  check_room();
  strand_.push(
      [next, previous = lease_, ending = ending(), claim = std::move(claim), wall_s = services_.wall_s] {
        if (previous) next->succeed(*previous, ending, wall_s());
        claim(*next);
      },
      std::move(completion));
  lease_ = std::move(next);
  unrecorded_.reset();
  state_ = Attempt::State::live;
  renewed_at_s_ = services_.now_s();
  // Other ranks may be watching the last attempt's lease, which the next renewal closes.
  renewal_requested_ = target_.has_other_ranks();
}

void LeaseKeeper::take_back(std::shared_ptr<RunLease> lease, Work first, Completion completion) {
  CKPTD_ASSERT(!lease_ && !strand_.is_working());
  lease_ = std::move(lease);
  if (lease_) state_ = Attempt::State::live;
  renewed_at_s_ = services_.now_s();
  strand_.push(
      [lease = lease_, first = std::move(first), wall_s = services_.wall_s] {
        first();
        if (lease) lease->claim(wall_s);
      },
      std::move(completion));
}

void LeaseKeeper::submit(LeaseWork work, Completion completion) {
  CKPTD_ASSERT(lease_ != nullptr);
  check_room();
  strand_.push([lease = lease_, work = std::move(work)] { work(*lease); }, std::move(completion));
}

void LeaseKeeper::after_queued(std::function<void()> done) {
  strand_.push([] {}, [done = std::move(done)](const std::exception_ptr&) { done(); });
}

Attempt::State LeaseKeeper::ending() const {
  return trainer_.has_crashed() ? Attempt::State::crashed : Attempt::State::closed;
}

Attempt::State LeaseKeeper::wanted_state(bool is_awaited) const {
  if (trainer_.is_present()) return Attempt::State::live;
  // A failing disk must not keep the next job out, unless other ranks still count on this one.
  const bool drains = (persister_.owes() && !persister_.failure()) || persister_.is_busy() || is_awaited;
  return drains ? Attempt::State::draining : ending();
}

bool LeaseKeeper::is_renewal_due(const std::set<std::uint32_t>& awaited) const {
  // Ranks that wait for this one take silence for a lost node, and time out unless they see progress.
  const double period_s =
      awaited.empty() ? kLeaseRenewal_s : std::min(kBusyLeaseRenewal_s, target_.config.client.timeout_s / 4);
  const bool earlier_attempt_is_done =
      std::any_of(awaited_attempts_.begin(), awaited_attempts_.end(), [&](std::uint32_t attempt) {
        return attempt != trainer_.attempt().number && !awaited.contains(attempt);
      });
  return services_.now_s() - renewed_at_s_ >= period_s || earlier_attempt_is_done || renewal_requested_;
}

void LeaseKeeper::advance(bool exiting) {
  if (exiting) unrecorded_.reset();
  if (unrecorded_ && services_.now_s() - renewed_at_s_ >= kReleaseRetry_s)
    renew(std::exchange(unrecorded_, nullptr), state_, {});
  if (!lease_) return;
  const auto awaited = persister_.awaited_attempts();
  const Attempt::State state = wanted_state(!awaited.empty());
  if (state == state_ && (strand_.is_working() || !is_renewal_due(awaited))) return;
  state_ = state;
  awaited_attempts_ = awaited;
  renewal_requested_ = false;
  renew(lease_, state, awaited);
  if (state < Attempt::State::closed) return;
  lease_.reset();
  released_at_s_ = services_.now_s();
}

void LeaseKeeper::renew(const std::shared_ptr<RunLease>& lease, Attempt::State state,
                        const std::set<std::uint32_t>& awaited) {
  renewed_at_s_ = services_.now_s();
  strand_.push(
      [lease, state, awaited, progress = progress_, wall_s = services_.wall_s] {
        lease->renew(state, awaited, progress, wall_s());
      },
      [this, lease, state, is_retry = !lease_, peer = trainer_.peer()](const std::exception_ptr& error) {
        if (!error) return;
        if (state >= Attempt::State::closed && !lease_) unrecorded_ = lease;
        if (is_retry) return;
        const protocol::Failure failure = protocol::failure_from(error);
        log::warning(target_.label, ": cannot renew the lease: ", failure.message);
        // Another job has taken the run, which ends this trainer's session.
        if (failure.code == ErrorCode::busy && peer == trainer_.peer()) trainer_.tell(failure);
      });
}

bool LeaseKeeper::is_working() const {
  // Once the lease has lapsed for other nodes too, recording its end is no reason to keep the Run.
  const bool retries = unrecorded_ && services_.now_s() - released_at_s_ < kLeaseLapse_s;
  return strand_.is_working() || retries || (lease_ && !trainer_.is_present() && !persister_.owes());
}

}  // namespace ckptd
