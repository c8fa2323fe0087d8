#include "daemon/core/commit/persister.hpp"

#include <algorithm>
#include <cmath>

#include "daemon/core/base/log.hpp"
#include "store/commit/part.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kMostWaiters = 256;
constexpr double kLongestRetry_s = 30;

// Retention that fails leaves too much behind, which must not fail the commit that came before it.
void delete_carefully(const Persister::Target& target, const std::function<void()>& work) {
  try {
    if (target.rank == 0 && !target.disk->is_deleted() && !is_superseded(*target.disk, target.attempt))
      work();
  } catch (const Error& error) {
    log::warning(target.label, ": retention stopped: ", error.what());
  }
}

// Returns those that were.
std::set<CheckpointId> remove_unless_spared(const Persister::Target& target, Archive::Access& access,
                                            std::vector<CheckpointId> ids) {
  std::set<CheckpointId> spared(ids.begin(), ids.end());
  if (target.spare) target.spare(target, access.history(), ids);
  for (const CheckpointId& id : ids) spared.erase(id);
  access.remove(ids);
  return spared;
}

std::uint32_t newest_committed_attempt(Disk& disk) {
  try {
    const auto record = newest_record(disk);
    return record ? record->id.attempt : 0;
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace

struct Persister::Result {
  std::optional<SnapshotHeader> header;
  std::string record;
  std::uint64_t raw_bytes = 0;
  std::uint64_t written_bytes = 0;
  std::uint32_t committed_attempt = 0;  // after a failure
  bool regular = false;
  bool healthy = true;
  bool hopeless = false;  // no retry can help
  bool unreadable = false;
  // For a snapshot of one rank among several.
  std::shared_ptr<JointWrite> joint;
  JointWrite::Situation situation;
  CommitState state = CommitState::committed;

  void set(const Entry& entry) {
    record = entry.record.summary().serialize();
    raw_bytes = entry.record.raw_bytes;
    written_bytes = entry.record.written_bytes;
    regular = !entry.temporary();
    healthy = entry.record.healthy;
  }
};

bool Persister::owes(std::uint64_t up_to_sequence, Until until) const {
  const auto views = ring_.snapshots();
  return std::any_of(views.begin(), views.end(), [&](const SlotView& view) {
    return view.state.owed && view.state.sequence <= up_to_sequence &&
           !(until == Until::delivered && joint.is_left_to_others(view.state.sequence));
  });
}

std::set<std::uint32_t> Persister::joint_attempts() const {
  std::set<std::uint32_t> attempts;
  for (const auto& [slot, state] : ring_.snapshots()) {
    const auto header = state.owed ? slot->header(state.sequence) : std::nullopt;
    if (header && header->world_size > 1) attempts.insert(header->id.attempt);
  }
  return attempts;
}

bool Persister::is_urgent() const {
  const auto views = ring_.snapshots();
  return std::any_of(views.begin(), views.end(),
                     [](const SlotView& view) { return view.state.owed && view.state.urgent; });
}

std::optional<SlotView> Persister::next() const {
  if (is_writing() || !target.archive || services_.now_s() < retry_at_s_) return std::nullopt;
  // Offers go first, since the other ranks wait for them. Of snapshots that can replace each other, the
  // newest does.
  std::optional<std::pair<std::tuple<bool, bool, std::uint64_t>, SlotView>> first;
  for (const SlotView& view : ring_.snapshots()) {
    const SlotState& state = view.state;
    const JointQueue::Item* item = joint.find(state.sequence);
    if (!state.owed || (item != nullptr && !item->ready)) continue;
    const auto header = view.slot->header(state.sequence);
    const bool is_joint = header && header->world_size > 1;
    const bool replaceable = is_joint && is_replaceable(state.cause, state.protect);
    const std::tuple order(!is_joint || item != nullptr, replaceable,
                           replaceable ? ~state.sequence : state.sequence);
    if (!first || order < first->first) first.emplace(order, view);
  }
  return first ? std::optional(first->second) : std::nullopt;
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
  turn_ = std::make_unique<WritePacer>(share_, target.config.max_write_rate, progress_);
  turn_->set_urgent(is_urgent());
  Target job = target;
  job.config.write.preallocate =
      failures_in_a_row_ == 0;  // on a nearly full disk a guess may take the last room
  const auto result = std::make_shared<Result>();
  const auto slot = snapshot.slot;
  if (const auto header = slot->header(terms.sequence); header && header->world_size > 1) {
    result->joint = joint.begin_turn(terms.sequence, target.disk, *header).write;
    result->situation = joint.situation(terms);
  }
  services_.background(
      [job, slot, terms, result, turn = turn_.get()] {
        try {
          write(job, *slot, terms, *turn, *result);
        } catch (const Error&) {
          result->committed_attempt = newest_committed_attempt(*job.disk);
          throw;
        }
      },
      [this, slot, terms, result](const std::exception_ptr& error) {
        turn_->set_urgent(false);
        if (target.rank == 0 && result->state != CommitState::open) {
          tidy_up();
        } else {
          turn_.reset();
        }
        error ? on_failed(*slot, terms, *result, protocol::failure_from(error))
              : on_written(*slot, terms, *result);
        advance();
      });
}

void Persister::write(const Target& target, const Slot& slot, const SlotState& terms, WritePacer& turn,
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

  if (result.joint) return write_jointly(target, snapshot, turn, result);
  result.hopeless = snapshot.header.world_size > 1;
  if (result.hopeless) fail(ErrorCode::corrupt, "a snapshot in shared memory was overwritten");
  auto access = target.archive->lock(target.config.client.timeout_s);
  result.set(access.commit(SlotChunks(snapshot), terms.cause, terms.protect, target.config.write, turn));
  // This is quick, and keeps the history that the trainer sees in step with what it is told. The space is
  // freed later.
  delete_carefully(target,
                   [&] { remove_unless_spared(target, access, access.plan(target.config.retention)); });
}

void Persister::write_jointly(const Target& target, const Snapshot& snapshot, WritePacer& turn,
                              Result& result) {
  const auto lock = [&target] { return target.archive->lock(target.config.client.timeout_s); };
  result.state = result.joint->advance(result.situation, snapshot, target.config.write, turn, lock);
  if (result.state == CommitState::given_up) delete_carefully(target, [&] { lock().note_given_up(); });
  if (result.state != CommitState::committed) return;
  auto record = read_record(*target.disk, snapshot.header.id);
  if (!record) {
    result.state = CommitState::removed;
    return;
  }
  Entry entry{std::move(*record), {}};
  raise_terms(*target.disk, entry, result.situation.terms);
  result.set(entry);
  delete_carefully(target, [&] {
    auto access = lock();
    remove_unless_spared(target, access, access.plan(target.config.retention));
  });
}

void Persister::on_written(Slot& slot, const SlotState& terms, const Result& result) {
  failure_.reset();
  failures_in_a_row_ = 0;
  if (result.state == CommitState::given_up) return on_given_up(slot, terms, result);
  if (result.state != CommitState::open) return on_committed(slot, terms, result);
  slot.update([](SlotState& state) { return std::exchange(state.held, false); });
  joint.end_turn(terms.sequence, services_.now_s() - last_turn_at_s_);
}

void Persister::on_given_up(Slot& slot, const SlotState& terms, const Result& result) {
  const CheckpointId& id = result.header->id;
  const auto situation = joint.situation(terms);
  const bool last_resort = is_emergency(terms.cause) && !terms.tentative && !situation.newer_pending &&
                           !(durable && id < durable->id);
  const std::string what =
      cat("step ", id.step, " of ", target.label, " was given up, since ", result.joint->why_given_up());
  const bool missed = is_regular(terms.cause) || last_resort;
  // A new trainer is not blamed for what the last one lost.
  if (missed && id.attempt >= target.first_attempt) {
    failure_ = {ErrorCode::not_found, what};
    if (is_regular(terms.cause)) tell_(protocol::WriteFailed{terms.sequence, *failure_});
    for (const Waiter& waiter : std::exchange(waiters_, {})) waiter.outcome(failure_);
  }
  missed ? log::warning(what) : log::info(what);
  joint.erase(terms.sequence);
  slot.update([&](SlotState& state) {
    state.held = state.owed = state.urgent = false;
    state.cause = Cause::none;
    return state.holds(terms.sequence);
  });
}

void Persister::on_committed(Slot& slot, const SlotState& terms, const Result& result) {
  // The word goes out first, so that whoever sees the debt gone and then asks has already been told.
  if (result.state == CommitState::committed)
    tell_(protocol::Committed{terms.sequence, result.record, result.regular});
  slot.update([&](SlotState& state) {
    if (!state.holds(terms.sequence)) return false;
    state.held = false;
    state.durable = true;
    state.tentative = false;
    state.owed = state.cause != terms.cause || state.protect != terms.protect;
    return true;
  });
  const double earlier_turns_s = result.joint ? joint.find(terms.sequence)->busy_s : 0;
  joint.erase(terms.sequence);
  if (!durable || durable->id < result.header->id) durable = result.header;
  if (terms.durable) return;
  const double took_s = earlier_turns_s + services_.now_s() - last_turn_at_s_;
  write_s_ = smoothed(write_s_, took_s);
  if (target.rank != 0) return;
  ++totals.writes;
  totals.raw_bytes += result.raw_bytes;
  totals.written_bytes += result.written_bytes;
  totals.write_s += took_s;
  if (took_s > 0) totals.last_bytes_per_s = static_cast<double>(result.written_bytes) / took_s;
  if (result.state == CommitState::committed) on_commit(result.header->id);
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
  if (result.hopeless) joint.erase(terms.sequence);
  ++totals.failures;
  committed_attempt_ = result.committed_attempt;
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

void Persister::give_up_superseded() {
  if (!failure_ || is_writing()) return;
  for (const SlotView& view : ring_.snapshots()) {
    const auto header = view.slot->header(view.state.sequence);
    if (!view.state.owed || !header || header->id.attempt >= committed_attempt_) continue;
    log::warning(target.label, ": gave up step ", header->id.step, ", since attempt ", committed_attempt_,
                 " has superseded it");
    view.slot->update([](SlotState& state) { return std::exchange(state.owed, false); });
    joint.erase(view.state.sequence);
    for (const Waiter& waiter : std::exchange(waiters_, {})) waiter.outcome(failure_);
  }
}

void Persister::remove(const std::vector<CheckpointId>& ids) {
  unwanted_.insert(ids.begin(), ids.end());
  advance();
}

void Persister::retain() {
  retention_due_ = true;
  advance();
}

void Persister::tidy_up() {
  unwanted_.merge(spared_);
  spared_.clear();
  const auto unwanted = std::make_shared<std::set<CheckpointId>>(std::exchange(unwanted_, {}));
  services_.background(
      [job = target, turn = turn_.get(), unwanted, with_retention = std::exchange(retention_due_, false)] {
        std::set<CheckpointId> ids = std::exchange(*unwanted, {});
        delete_carefully(job, [&] {
          auto access = job.archive->lock(job.config.client.timeout_s);
          if (with_retention) remove_unless_spared(job, access, access.plan(job.config.retention));
          std::erase_if(ids, [&](const CheckpointId& id) { return !access.history().entries.contains(id); });
          if (!ids.empty()) *unwanted = remove_unless_spared(job, access, {ids.begin(), ids.end()});
          access.sweep(*turn);
        });
      },
      [this, unwanted](const std::exception_ptr&) {
        spared_ = std::move(*unwanted);
        turn_.reset();
        advance();
      });
}

void Persister::advance() {
  if (!turn_ && (retention_due_ || !unwanted_.empty())) {
    turn_ = std::make_unique<WritePacer>(share_, target.config.max_write_rate, progress_);
    tidy_up();
  }
  if (turn_) turn_->set_urgent(is_urgent());
  for (Waiter& waiter : std::exchange(waiters_, {})) {
    const bool tidy = waiter.until == Until::tidy || waiter.until == Until::stalled;
    const bool stalled = waiter.until == Until::stalled && !is_writing() && joint.is_stalled();
    if (!stalled && (owes(waiter.sequence, waiter.until) || (tidy && is_writing() && !owes()))) {
      waiters_.push_back(std::move(waiter));
    } else {
      waiter.outcome(std::nullopt);
    }
  }
}

void Persister::when_settled(std::uint64_t sequence, Until until, Outcome outcome) {
  if (waiters_.size() == kMostWaiters) {  // a caller that polls leaves its timed-out requests behind
    const Waiter oldest = std::move(waiters_.front());
    waiters_.erase(waiters_.begin());
    oldest.outcome(protocol::Failure{ErrorCode::busy, "too many calls wait for this run's disk"});
  }
  if (owes(sequence)) retry_at_s_ = 0;
  waiters_.push_back({sequence, until, std::move(outcome)});
  advance();
}

}  // namespace ckptd
