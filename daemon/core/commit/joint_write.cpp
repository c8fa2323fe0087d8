#include "daemon/core/commit/joint_write.hpp"

#include "store/format/attempt.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

// How long a daemon that is to exit waits for the assignment.
constexpr double kLeavingGrace_s = 3;
// How long a snapshot that a newer one could replace waits for all ranks to offer that one.
constexpr double kYield_s = 1.5;
constexpr double kRequestPeriod_s = 1;
constexpr double kWatchPeriod_s = 0.25;

bool has_passed(std::optional<double>& last_at_s, double period_s, double now_s) {
  if (last_at_s && now_s - *last_at_s < period_s) return false;
  last_at_s = now_s;
  return true;
}

}  // namespace

CommitState JointWrite::advance(const Situation& situation, const ChunkSource& source,
                                const RunTarget& target, Pacer& pacer) {
  const auto give_up_for = [this](const Error& error) {
    why_given_up_ = error.what();
    give_up(*disk_, header_.id);
  };
  const auto or_give_up = [&give_up_for](const std::function<void()>& work) {
    try {
      work();
    } catch (const CorruptCheckpoint& error) {
      give_up_for(error);
    }
  };
  // No step runs twice in a row, so that a file which this node cannot see yet does not keep it looping.
  for (Step last = Step::wait, step = next_step(situation); step != Step::wait && step != last;
       last = std::exchange(step, next_step(situation))) {
    if (step == Step::clean_up) {
      if (state_ == CommitState::committed && is_leader()) {
        if (const auto committed = read_committed()) target.lock_archive().adopt({committed->record, {}});
      }
      commit_.clean_up(state_);
      return state_;
    }
    try {
      if (step == Step::offer) commit_.offer(source, pacer);
      if (step == Step::assign) {
        auto access = target.lock_archive();
        or_give_up([&] { commit_.assign(access.parent_for(header_.id)); });
      }
      if (step == Step::deliver) commit_.deliver(source, situation.terms, target.config.write, pacer);
      if (step == Step::commit) or_give_up([&] { commit_.commit(pacer); });
    } catch (const TooLarge& error) {
      give_up_for(error);
    } catch (const SnapshotLost& error) {
      is_lost_ = true;
      disk_->make_directory(paths::checkpoint(header_.id));  // no rank may have offered yet
      give_up_for(error);
    }
    if (step == Step::give_up) give_up(*disk_, header_.id);
  }
  return CommitState::open;
}

JointWrite::Step JointWrite::next_step(const Situation& situation) {
  state_ = commit_.read_state();
  if (state_ != CommitState::open) return Step::clean_up;
  if (!began_at_s_) began_at_s_ = situation.now_s;
  if (situation.leaving && !leaving_at_s_) leaving_at_s_ = situation.now_s;
  if (!commit_.has_offered()) {
    offer_began_at_s_ = situation.now_s;
    return Step::offer;
  }
  // An offer may take long, and `now_s` stands still until the next write or poll.
  if (!offered_by_s_ && situation.now_s != offer_began_at_s_) offered_by_s_ = situation.now_s;
  assigned_ = assigned_ || commit_.is_assigned();
  if (is_leader() && !assigned_ && situation.newer_whole && situation.terms.replaceable())
    return Step::give_up;
  if (!assigned_) request_persist(situation);
  return commit_.has_delivered() ? after_delivery(situation) : before_delivery(situation);
}

JointWrite::Step JointWrite::before_delivery(const Situation& situation) {
  if (assigned_ || (leaving_at_s_ && situation.now_s - *leaving_at_s_ > kLeavingGrace_s))
    return Step::deliver;
  if (!is_leader())
    return disk_->exists(paths::manifest(header_.id, kLeader)) ? Step::deliver : watch_leader(situation);
  if (const auto rank = commit_.missing_offer())
    return watch(*rank, paths::offer(header_.id, *rank), situation);
  const bool yields =
      situation.newer_pending && situation.terms.replaceable() && situation.now_s - *began_at_s_ < kYield_s;
  return situation.another_goes_first || yields ? Step::wait : Step::assign;
}

JointWrite::Step JointWrite::after_delivery(const Situation& situation) {
  const bool leads = is_leader() || leader_gone_;
  if (!leads && !may_be_last_) return watch_leader(situation);
  const auto rank = commit_.missing_part();
  if (!rank) return Step::commit;
  may_be_last_ = false;
  return leads ? watch(*rank, paths::manifest(header_.id, *rank), situation) : Step::wait;
}

JointWrite::Step JointWrite::watch_leader(const Situation& situation) {
  const Step step = watch(kLeader, paths::manifest(header_.id, kLeader), situation);
  return leader_gone_ && commit_.has_delivered() ? after_delivery(situation) : step;
}

JointWrite::Step JointWrite::watch(std::uint32_t rank, const std::string& awaited,
                                   const Situation& situation) {
  if (!is_gone(rank, situation)) return Step::wait;
  if (disk_->exists(awaited)) {  // it delivered before it went
    leader_gone_ = true;
    return Step::wait;
  }
  why_given_up_ = cat("rank ", rank, " never delivered its part");
  watched_at_s_.reset();  // so that the write which follows a poll checks again at once
  return Step::give_up;
}

bool JointWrite::is_gone(std::uint32_t rank, const Situation& situation) {
  if (!has_passed(watched_at_s_, kWatchPeriod_s, situation.now_s)) return false;
  const auto lease = Attempt::read(*disk_, header_.id.attempt, rank);
  if (!lease) return !situation.trainer_is_here && situation.now_s - *began_at_s_ > kLeaseLapse_s;
  const std::pair seen(rank, lease->progress);
  saw_progress_ = std::exchange(seen_, seen) != seen || saw_progress_;
  // While the job lives, a silent node is more likely slow than dead.
  const bool certain = lease->ended() || lease->trainer.on_this_node();
  if (!certain && situation.trainer_is_here) return false;
  // Giving up loses steps, so a silent node gets its whole lease unless a new job is waiting. By then a live
  // one has seen the persist request, and has renewed its lease.
  const bool is_pressed = !situation.trainer_is_here && offered_by_s_ &&
                          situation.now_s - *offered_by_s_ > kSilence_s &&
                          has_successor(*disk_, header_.id.attempt);
  return holder_of(*disk_, *lease, situation.wall_s, is_pressed ? Lapse::early : Lapse::usual) ==
         Holder::nobody;
}

void JointWrite::request_persist(const Situation& situation) {
  // A regular snapshot is most likely owed on every rank already.
  if (is_regular(situation.terms.cause) && situation.now_s - *began_at_s_ < kRequestPeriod_s) return;
  if (has_passed(requested_at_s_, kRequestPeriod_s, situation.now_s))
    post_persist_request(*disk_, {header_.id, situation.terms});
}

}  // namespace ckptd
