#include "daemon/core/persister.hpp"

#include <algorithm>
#include <cmath>

#include "daemon/core/log.hpp"
#include "store/files.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kMostWaiters = 256;
constexpr double kLongestRetry_s = 30;

// Retention that fails leaves too much behind, which must not fail the commit that came before it.
void delete_carefully(const Persister::Target& target, const std::function<void()>& work) {
  try {
    if (!target.disk->is_deleted() && !is_superseded(*target.disk, target.attempt)) work();
  } catch (const Error& error) {
    log::warning(target.label, ": retention stopped: ", error.what());
  }
}

}  // namespace

struct Persister::Result {
  std::optional<SnapshotHeader> header;
  std::string record;
  std::uint64_t written_bytes = 0;
  bool regular = false;
  bool healthy = true;
  bool hopeless = false;  // no retry can help
  bool unreadable = false;
};

bool Persister::owes(std::uint64_t up_to_sequence) const {
  const auto views = ring_.snapshots();
  return std::any_of(views.begin(), views.end(), [&](const SlotView& view) {
    return view.state.owed && view.state.sequence <= up_to_sequence;
  });
}

bool Persister::is_urgent() const {
  const auto views = ring_.snapshots();
  return std::any_of(views.begin(), views.end(),
                     [](const SlotView& view) { return view.state.owed && view.state.urgent; });
}

std::optional<SlotView> Persister::next() const {
  if (is_writing() || !target.archive || services_.now_s() < retry_at_s_) return std::nullopt;
  for (const SlotView& view : ring_.snapshots()) {
    if (view.state.owed) return view;
  }
  return std::nullopt;
}

void Persister::start(const SlotView& snapshot) {
  SlotState terms;
  const bool held = snapshot.slot->update([&](SlotState& state) {
    state.held = true;
    terms = state;
    return state.holds(snapshot.state.sequence) && state.owed;
  });
  if (!held) return;
  last_turn_at_s_ = services_.now_s();
  turn_ = std::make_unique<Turn>(share_, target.config.max_write_rate, progress_);
  turn_->set_urgent(is_urgent());
  Target job = target;
  job.config.write.preallocate =
      failures_in_a_row_ == 0;  // on a nearly full disk a guess may take the last room
  const auto result = std::make_shared<Result>();
  const auto slot = snapshot.slot;
  services_.background(
      [job, slot, terms, result, turn = turn_.get()] { write(job, *slot, terms, *turn, *result); },
      [this, slot, terms, result](const std::exception_ptr& error) {
        turn_->set_urgent(false);
        tidy_up();
        error ? on_failed(*slot, terms, *result, protocol::failure_from(error))
              : on_committed(*slot, terms, *result);
        advance();
      });
}

void Persister::write(const Target& target, const Slot& slot, const SlotState& terms, Turn& turn,
                      Result& result) {
  Snapshot snapshot;
  try {
    snapshot = slot.snapshot();
  } catch (const CorruptCheckpoint&) {
    result.hopeless = result.unreadable = true;
    throw;
  }
  result.header = snapshot.header;
  // A directory that was emptied may hold a new run by now, which this snapshot would outrank.
  const std::uint32_t number = snapshot.header.id.attempt;
  const auto attempt = Attempt::read(*target.disk, number);
  result.hopeless =
      attempt ? attempt->nonce != snapshot.header.nonce : !target.disk->exists(paths::attempt(number));
  if (result.hopeless)
    fail(ErrorCode::not_found, "the run in ", in_quotes(target.disk->root()), " was deleted");

  auto access = target.archive->lock(target.config.client.timeout_s);
  const Entry& entry = access.commit(snapshot, terms.cause, terms.protect, target.config.write, turn);
  result.record = entry.record.serialize();
  result.written_bytes = entry.record.written_bytes;
  result.regular = !entry.temporary();
  result.healthy = entry.record.healthy;
  // This is quick, and keeps the history that the trainer sees in step with what it is told. The space is
  // freed later.
  delete_carefully(target, [&] { access.remove(access.plan(target.config.retention)); });
}

void Persister::on_committed(Slot& slot, const SlotState& terms, const Result& result) {
  // The word goes out first, so that whoever sees the debt gone and then asks has already been told.
  tell_(protocol::Committed{terms.sequence, result.record, result.regular});
  slot.update([&](SlotState& state) {
    if (!state.holds(terms.sequence)) return false;
    state.held = false;
    state.durable = true;
    state.owed = state.cause != terms.cause || state.protect != terms.protect;
    return true;
  });
  failure_.reset();
  failures_in_a_row_ = 0;
  if (!durable || durable->id < result.header->id) durable = result.header;
  if (terms.durable) return;
  const double took_s = services_.now_s() - last_turn_at_s_;
  write_s_ = smoothed(write_s_, took_s);
  log::info(target.label, ": step ", result.header->id.step, " is durable, since ", detail_of(terms.cause),
            ": wrote ", format_bytes(result.written_bytes), " in ", format_seconds(took_s),
            result.healthy ? "" : ". It is unhealthy");
}

void Persister::on_failed(Slot& slot, const SlotState& terms, const Result& result,
                          const protocol::Failure& failure) {
  slot.update([&](SlotState& state) {
    state.held = false;
    state.owed = state.owed && !result.hopeless;
    if (result.unreadable && state.holds(terms.sequence)) state = {.phase = Phase::empty};
    return true;
  });
  // One more try comes at once and unannounced: a failed sync, or leftovers that filled the disk, need no
  // more.
  if (++failures_in_a_row_ == 1 && !result.hopeless)
    return log::warning(target.label, ": trying again: ", failure.message);
  const std::string what = result.header ? cat("step ", result.header->id.step) : "a snapshot";
  failure_ = {failure.code, cat("cannot persist ", what, " of ", target.label, ": ", failure.message,
                                result.hopeless ? "" : ". The daemon keeps the snapshot and goes on trying")};
  log::error(failure_->message);
  if (failures_in_a_row_ == 2 || result.hopeless) tell_(protocol::WriteFailed{terms.sequence, *failure_});
  if (result.hopeless) failures_in_a_row_ = 0;
  retry_at_s_ = services_.now_s() + std::min(kLongestRetry_s, std::ldexp(0.125, failures_in_a_row_));
  for (const Waiter& waiter : std::exchange(waiters_, {})) waiter.outcome(failure_);
}

void Persister::tidy_up() {
  services_.background(
      [job = target, turn = turn_.get()] {
        delete_carefully(job, [&] { job.archive->lock(job.config.client.timeout_s).sweep(*turn); });
      },
      [this](const std::exception_ptr&) {
        turn_.reset();
        advance();
      });
}

void Persister::advance() {
  if (turn_) turn_->set_urgent(is_urgent());
  for (Waiter& waiter : std::exchange(waiters_, {})) {
    if (owes(waiter.sequence) || (waiter.tidy && is_writing() && !owes())) {
      waiters_.push_back(std::move(waiter));
    } else {
      waiter.outcome(std::nullopt);
    }
  }
}

void Persister::when_settled(std::uint64_t sequence, bool tidy, Outcome outcome) {
  if (waiters_.size() == kMostWaiters) {  // a caller that polls leaves its timed-out requests behind
    const Waiter oldest = std::move(waiters_.front());
    waiters_.erase(waiters_.begin());
    oldest.outcome(protocol::Failure{ErrorCode::busy, "too many calls wait for this run's disk"});
  }
  if (owes(sequence)) retry_at_s_ = 0;
  waiters_.push_back({sequence, tidy, std::move(outcome)});
  advance();
}

}  // namespace ckptd
