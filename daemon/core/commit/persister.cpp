#include "daemon/core/commit/persister.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "common/os/assert.hpp"
#include "daemon/core/base/commit_event.hpp"
#include "daemon/core/base/log.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kMostWaiters = 256;
constexpr double kLongestRetry_s = 30;

// Not validated yet: it serves only to choose the committer.
SnapshotHeader peek_header(const SlotView& view) {
  return view.slot->header(view.state.sequence).value_or(SnapshotHeader{});
}

}  // namespace

Persister::Persister(const Services& services, DiskShare& share, const Ring& ring, const RunTarget& target,
                     const TrainerLink& trainer, Pruner& pruner, std::function<void()> on_committed,
                     OnCounted on_counted)
    : services_(services),
      share_(share),
      ring_(ring),
      target_(target),
      trainer_(trainer),
      pruner_(pruner),
      on_committed_(std::move(on_committed)),
      on_counted_(std::move(on_counted)),
      committers_({services, ring, target, trainer, exit_}) {}

std::uint64_t Persister::owe_newest(Cause cause) {
  if (!target_.duties.writes) return 0;
  // With a disk on each node, the step that has copies is the newest that survives the loss of one.
  for (const auto& [slot, state] : ring_.snapshots()) {
    if (state.kept && target_.place.own_disks) slot->owe(state.sequence, cause);
  }
  // The trainer may reuse a slot just before it is marked, and then there is a newer snapshot to mark. With
  // several ranks it goes on until no newer one appears, since the others hear only of what is owed.
  std::uint64_t newest = 0;
  for (int tries = 0; tries < 100; ++tries) {
    const auto snapshots = ring_.essential();
    if (snapshots.empty() || snapshots.back().state.sequence == newest) break;
    for (const auto& [slot, state] : snapshots) {
      if (slot->owe(state.sequence, cause)) newest = state.sequence;
    }
    if (newest != 0 && !target_.has_other_ranks()) break;
  }
  if (cause == Cause::daemon_stopping) exit_.owed_up_to = newest;
  return newest;
}

bool Persister::owes(std::uint64_t up_to_sequence, Until until) const {
  return ring_.any_owed([&](const SlotState& state) {
    return state.sequence <= up_to_sequence &&
           !(until == Until::delivered && committers_.is_left_to_others(state.sequence));
  });
}

std::optional<SlotView> Persister::next() const {
  if (is_busy() || !target_.archive || services_.now_s() < retry_at_s_) return std::nullopt;
  std::optional<std::pair<std::tuple<bool, bool, std::uint64_t>, SlotView>> first;
  for (const SlotView& view : ring_.snapshots()) {
    const SlotState& state = view.state;
    const auto priority = state.owed ? committers_.choose(peek_header(view)).priority(state) : std::nullopt;
    if (!priority) continue;
    const std::tuple order(!priority->blocks_other_ranks, priority->replaceable,
                           priority->replaceable ? ~state.sequence : state.sequence);
    if (!first || order < first->first) first.emplace(order, view);
  }
  return first ? std::optional(first->second) : std::nullopt;
}

void Persister::enter(Stage stage) {
  CKPTD_ASSERT(stage != stage_ && (stage != Stage::writing || stage_ == Stage::idle));
  if (stage_ == Stage::idle) pacer_.emplace(share_, target_.config.max_write_rate, progress_);
  if (stage == Stage::idle) pacer_.reset();
  stage_ = stage;
}

void Persister::start_write() {
  const auto view = next();
  if (!view) return;
  SlotState snapshot;
  const bool held = view->slot->update([&](SlotState& state) {
    state.held = true;
    snapshot = state;
    return state.holds(view->state.sequence) && state.owed;
  });
  if (!held) return;
  const SnapshotHeader header = peek_header(*view);
  Committer& committer = committers_.choose(header);
  const auto job = std::make_shared<WriteJob>(
      WriteJob{view->slot, ring_.segments(), snapshot, header.world_size,
               committer.prepare_write(snapshot, header), target_, pruner_.deleter()});
  // On a nearly full disk, preallocating a guessed size may be what made the last try fail.
  job->target.config.write.preallocate = failures_in_a_row_ == 0;

  enter(Stage::writing);
  write_began_at_s_ = services_.now_s();
  pacer_->set_urgent(ring_.is_urgent());
  services_.background(
      [job, &pacer = *pacer_, sleep_s = services_.sleep_s] { job->run(pacer, sleep_s); },
      [this, job, &committer](const std::exception_ptr& error) { on_write_ended(*job, committer, error); });
}

void Persister::on_write_ended(const WriteJob& job, Committer& committer, const std::exception_ptr& error) {
  CKPTD_ASSERT(stage_ == Stage::writing);
  pacer_->set_urgent(false);
  lease_was_lost_ = lease_was_lost_ || job.remade_attempt;
  const bool waits = !error && job.result.state == CommitState::open;
  // Also after a failure, which may have left files behind.
  target_.duties.maintains_directory && !waits ? tidy() : enter(Stage::idle);
  if (error) {
    on_failed(job, protocol::failure_from(error));
  } else {
    failure_.reset();
    failures_in_a_row_ = 0;
    if (waits) {
      on_waiting(job, committer);
    } else if (job.result.state == CommitState::given_up) {
      on_given_up(job);
    } else {
      on_committed(job);
    }
  }
  settle();
}

void Persister::on_waiting(const WriteJob& job, Committer& committer) {
  job.slot->update([](SlotState& state) { return std::exchange(state.held, false); });
  earlier_writes_s_[job.snapshot.sequence] += services_.now_s() - write_began_at_s_;
  committer.on_waiting(job.snapshot.sequence);
}

void Persister::on_given_up(const WriteJob& job) {
  const SlotState& snapshot = job.snapshot;
  const CheckpointId& id = job.header->id;
  // An emergency save is a loss only if all ranks had captured it, and nothing newer takes its place.
  const bool has_newer = (durable_ && id < durable_->id) || ring_.any_owed([&](const SlotState& other) {
    return other.sequence > snapshot.sequence;
  });
  const bool is_loss =
      is_regular(snapshot.cause) || (is_emergency(snapshot.cause) && !snapshot.tentative && !has_newer);
  const std::string what =
      cat("step ", id.step, " of ", target_.label, " was given up, since ", job.result.why_given_up);
  // A trainer that has stopped streaming it is dead, or has reported that itself.
  if (is_loss && !job.is_withdrawn() && id.attempt >= target_.first_attempt) {
    failure_ = {ErrorCode::not_found, what};
    if (is_regular(snapshot.cause)) trainer_.tell(protocol::WriteFailed{snapshot.sequence, *failure_});
    fail_waiters();
  }
  is_loss || job.result.is_lost ? log::warning(what) : log::info(what);
  forget(snapshot.sequence);
  job.slot->update([&](SlotState& state) {
    if (!state.holds(snapshot.sequence)) return false;
    state.held = state.owed = state.urgent = false;
    state.cause = Cause::none;
    if (job.result.is_lost || snapshot.streamed) state = {.phase = Phase::empty};
    return true;
  });
}

// Also for a checkpoint that other ranks committed, and that retention has removed since.
void Persister::on_committed(const WriteJob& job) {
  const SlotState& snapshot = job.snapshot;
  const double took_s = earlier_writes_s_[snapshot.sequence] + services_.now_s() - write_began_at_s_;
  if (trainer_.is_open()) trainer_.control().write_us += static_cast<std::uint64_t>(took_s * 1e6);
  if (!durable_ || durable_->id < job.header->id) durable_ = job.header;
  publish_durable();
  if (trainer_.is_open() && !snapshot.durable) {
    ++trainer_.control().checkpoints;
    trainer_.control().raw_bytes += job.result.raw_bytes;
    trainer_.control().written_bytes += job.result.written_bytes;
  }
  // The event is sent before the slot changes, so a trainer that sees the slot durable can already read it.
  if (job.result.state == CommitState::committed) {
    on_committed_();
    trainer_.tell(protocol::Committed{snapshot.sequence, job.result.record_summary, job.result.regular});
  }
  job.slot->update([&](SlotState& state) {
    if (!state.holds(snapshot.sequence)) return false;
    state.held = false;
    state.durable = true;
    state.tentative = state.tentative && job.header->is_of_share();  // another node may lack it
    // If it became regular or protected meanwhile, one more write marks the checkpoint so.
    state.owed = state.cause != snapshot.cause || state.protect != snapshot.protect;
    return true;
  });
  forget(snapshot.sequence);
  if (snapshot.durable) return;  // this write only set marks
  write_s_ = smoothed(write_s_, took_s);
  if (target_.duties.leads_job) report_commit(job, took_s);
}

void Persister::publish_durable() const {
  if (!durable_ || !trainer_.is_open()) return;
  trainer_.control().durable_step = durable_->id.step;
  trainer_.control().durable_attempt = durable_->id.attempt;
}

void Persister::report_commit(const WriteJob& job, double took_s) {
  const CommitResult& result = job.result;
  const CheckpointId& id = job.header->id;
  ++totals_.writes;
  totals_.raw_bytes += result.raw_bytes;
  totals_.written_bytes += result.written_bytes;
  totals_.write_s += took_s;
  on_counted_(
      *job.header,
      {1, result.raw_bytes, result.written_bytes, took_s, {{id.step, job.header->time, job.snapshot.cause}}});
  if (took_s > 0) totals_.last_bytes_per_s = static_cast<double>(result.written_bytes) / took_s;
  if (result.state == CommitState::committed && !target_.is_copy()) {
    services_.on_commit({target_.directory, target_.disk, target_.path, target_.id, id,
                         target_.config.disk.umask, target_.config.hooks});
  }
  log::info(target_.label, ": step ", id.step, " is durable, since ", detail_of(job.snapshot.cause),
            ": wrote ", format_bytes(result.written_bytes), " in ", format_seconds(took_s),
            result.healthy ? "" : ". It is unhealthy");
}

void Persister::on_failed(const WriteJob& job, const protocol::Failure& failure) {
  const std::uint64_t sequence = job.snapshot.sequence;
  const bool hopeless = job.fault != WriteJob::Fault::passing;
  job.slot->update([&](SlotState& state) {
    state.held = false;
    state.owed = state.owed && !hopeless;
    const bool is_useless = job.fault == WriteJob::Fault::unreadable || (hopeless && state.streamed);
    if (is_useless && state.holds(sequence)) state = {.phase = Phase::empty};
    return true;
  });
  if (hopeless) forget(sequence);
  ++totals_.failures;
  found_run_deleted_ = job.fault == WriteJob::Fault::run_deleted;
  newest_committed_attempt_ = job.newest_committed_attempt;
  // The first retry comes at once, and the trainer is not told. It is all that a failed sync needs, or a disk
  // that was full of leftovers.
  if (++failures_in_a_row_ == 1 && !hopeless)
    return log::warning(target_.label, ": trying again: ", failure.message);
  const std::string what = job.header ? cat("step ", job.header->id.step) : "a snapshot";
  failure_ = {
      failure.code,
      cat("cannot persist ", what, " of ", target_.label, ": ", failure.message,
          hopeless || job.snapshot.streamed ? "" : ". The daemon keeps the snapshot and goes on trying")};
  log::error(failure_->message);
  if (failures_in_a_row_ == 2 || hopeless) trainer_.tell(protocol::WriteFailed{sequence, *failure_});
  if (hopeless) failures_in_a_row_ = 0;
  retry_at_s_ = services_.now_s() + std::min(kLongestRetry_s, std::ldexp(0.125, failures_in_a_row_));
  fail_waiters();
}

void Persister::give_up_superseded() {
  if (!failure_ || is_busy()) return;
  for (const SlotView& view : ring_.snapshots()) {
    const auto header = view.slot->header(view.state.sequence);
    if (!view.state.owed || !header || header->id.attempt >= newest_committed_attempt_) continue;
    log::warning(target_.label, ": gave up step ", header->id.step, ", since attempt ",
                 newest_committed_attempt_, " has superseded it");
    view.slot->update([](SlotState& state) { return std::exchange(state.owed, false); });
    forget(view.state.sequence);
    fail_waiters();
  }
}

void Persister::forget(std::uint64_t sequence) {
  committers_.forget(sequence);
  earlier_writes_s_.erase(sequence);
}

void Persister::tidy() {
  enter(Stage::tidying);
  pruner_.tidy(*pacer_, [this] {
    enter(Stage::idle);
    settle();
  });
}

void Persister::advance(bool exiting) {
  if (target_.duties.writes) committers_.advance(exiting);
  settle();
}

// Tidying starts before any waiter is looked at, so that one who waits for it is not answered too soon.
void Persister::settle() {
  if (stage_ == Stage::idle && pruner_.is_due()) tidy();
  if (pacer_) pacer_->set_urgent(ring_.is_urgent());
  for (Waiter& waiter : std::exchange(waiters_, {})) {
    if (is_over(waiter)) {
      waiter.on_settled(std::nullopt);
    } else {
      waiters_.push_back(std::move(waiter));
    }
  }
}

bool Persister::is_over(const Waiter& waiter) const {
  if (waiter.until == Until::stalled && !is_busy() &&
      !ring_.any_owed([this](const SlotState& state) { return !committers_.is_stalled(state.sequence); }))
    return true;
  if (owes(waiter.sequence, waiter.until)) return false;
  // While newer snapshots are owed the disk may never be idle, so then it does not wait for retention.
  const bool wants_tidy = waiter.until == Until::tidy || waiter.until == Until::stalled;
  return !wants_tidy || !is_busy() || owes();
}

void Persister::fail_waiters() {
  for (const Waiter& waiter : std::exchange(waiters_, {})) waiter.on_settled(failure_);
}

void Persister::when_settled(std::uint64_t sequence, Until until, OnSettled on_settled) {
  if (waiters_.size() == kMostWaiters) {  // a caller that polls leaves its timed-out requests behind
    const Waiter oldest = std::move(waiters_.front());
    waiters_.erase(waiters_.begin());
    oldest.on_settled(protocol::Failure{ErrorCode::busy, "too many calls wait for this run's disk"});
  }
  if (owes(sequence)) retry_at_s_ = 0;
  waiters_.push_back({sequence, until, std::move(on_settled)});
  settle();
}

}  // namespace ckptd
