#include "libclient/peers/peers.hpp"

#include <algorithm>

#include "libclient/peers/remote_shares.hpp"

namespace ckptd {
namespace {

constexpr double kHookPeriod_s = 0.05;
// For what the caller has not asked for, and can do without.
constexpr double kShortWait_s = 2;
constexpr std::size_t kMostWarnings = 16;

}  // namespace

Peers::Peers(std::shared_ptr<Disk> disk, Session& session, const Group& group, JobNodes nodes,
             bool has_remote, std::function<void()> on_wait)
    : group_(group),
      on_wait_(std::move(on_wait)),
      nodes_(std::move(nodes)),
      messenger_(group.rank(), group.size(), nodes_.transport),
      context_{std::move(disk),
               session,
               nodes_.topology,
               messenger_,
               *nodes_.threads,
               nodes_.config,
               has_remote,
               [this](const std::string& text) {
                 const Lock lock(mutex_);
                 if (warnings_.size() < kMostWarnings) warnings_.push_back(text);
               },
               progress_},
      conversation_(messenger_,
                    [this](const std::function<bool()>& is_over, std::uint32_t rank) {
                      Deadline deadline({group_.long_timeout_s(), {}, on_wait_, group_.name_missing_rank});
                      while (!context_.threads.wait(is_over, kHookPeriod_s, Threads::kUsualPause_s))
                        deadline.check(0, cat("rank ", rank, " to answer"));
                    }),
      stale_attempt_(session.opened().stale_attempt),
      server_(context_) {
  context_.config.shares_disk = !session.opened().own_disks;
  if (!sees_all_nodes()) return;
  if (own_disks() && has_remote) {
    group.together([this] {
      if (group_.rank() == 0) on_remote_ = list_remote(context_);
    });
  }
  stale_attempt_ = static_cast<std::uint32_t>(group.max({stale_attempt_})[0]);
  const bool has_rounds = own_disks() || topology().nodes() > 1;
  at_opening_ = survey(true);
  if (at_opening_.stale_attempt > stale_attempt_) {
    stale_attempt_ = at_opening_.stale_attempt;
    at_opening_ = survey(true);
  }
  if (stale_attempt_ > 0) {
    group.together([&] {
      if (topology().leads_node())
        session.request(protocol::Forget{stale_attempt_}, "the daemon to drop old snapshots");
    });
  }
  if (!has_rounds) return;
  Inventory history = at_opening_;
  std::erase_if(history.steps, [](const KnownStep& step) { return step.shares.empty(); });
  for (KnownStep& step : history.steps) step.in_memory = {};
  rounds_ = std::make_unique<Rounds>(
      context_, group, server_,
      [this](std::uint32_t owner) { return nodes_.connect_guest(owner, context_.session.opened().attempt); },
      decode<JobRetention>(group.share(session.opened().retention)), own_disks() ? &history : nullptr);
}

Room::Duty Peers::duty() const {
  if (!rounds_ || topology().nodes() == 1) return Room::Duty::none;
  return context_.config.copies > 0 ? Room::Duty::keeps : Room::Duty::tries_to_keep;
}

void Peers::on_saved(const CheckpointId& id, std::uint64_t sequence) {
  if (!rounds_) return;
  if (rounds_->has_ended()) return rounds_->let_go();
  rounds_->copier().on_saved(id, sequence);
  context_.threads.wake();
}

bool Peers::shows_progress() {
  if (!rounds_) return false;
  const auto [count, is_copying] = rounds_->read(
      [this](const Rounds::State& state) { return std::pair(state.progress + progress_, state.is_copying); });
  const double now_s = context_.threads.now_s();
  const Lock lock(mutex_);
  auto& seen = seen_progress_;
  if (now_s - seen.asked_at_s < 1) return false;
  seen.asked_at_s = now_s;
  if (std::exchange(seen.count, count) != count) seen.changed_at_s = now_s;
  // While other ranks are copying, this one sees no sign of it.
  return now_s - seen.changed_at_s < (is_copying ? group_.long_timeout_s() : 1);
}

void Peers::report(const Warn& warn) {
  if (!rounds_) return;
  const auto failure = context_.config.copies > 0 || own_disks() ? rounds_->failure() : std::nullopt;
  Lock lock(mutex_);
  if (failure && !own_disks() && !std::exchange(has_reported_end_, true))
    warnings_.push_back(cat("snapshots no longer reach the other nodes: ", failure->message));
  const auto warnings = std::exchange(warnings_, {});
  lock.unlock();
  for (const std::string& text : warnings) warn(text);
  if (failure && own_disks()) fail(failure->code, "no step can become durable any more: ", failure->message);
}

Inventory Peers::survey(bool with_metadata) {
  Inventory own;
  group_.together([&] {
    if (!topology().leads_node()) return;
    // Memory comes first, so that the disk has whatever leaves it meanwhile.
    own = list_memory(context_, stale_attempt_, with_metadata && group_.size() > 1);
    if (own_disks()) own.add(list_disk(context_));
    if (group_.rank() != 0 || !own_disks()) return;
    Inventory remote =
        rounds_ ? *rounds_->read([](const Rounds::State& state) { return state.history; }) : on_remote_;
    for (KnownStep& step : remote.steps) {
      std::erase_if(step.shares, [](const KnownShare& share) { return !share.on_remote; });
      for (KnownShare& share : step.shares) share.nodes.clear();
      if (!step.shares.empty()) own.add(std::move(step));
    }
    own.faults.insert(own.faults.end(), on_remote_.faults.begin(), on_remote_.faults.end());
  });
  return topology().nodes() > 1 ? conversation_.combine(Tag::survey, std::move(own)) : group_.share(own);
}

std::unique_ptr<PartFinder> Peers::find_parts(KnownStep step) {
  return std::make_unique<PartFinder>(context_, group_, conversation_, server_, std::move(step), on_wait_);
}

void Peers::on_restored(const CheckpointId& id) {
  if (rounds_) rounds_->copier().on_restored(id);
}

bool Peers::wait(const Test& is_over, std::string_view what, Timeout timeout, std::optional<double> stall_s) {
  if (rounds_->read(is_over)) return true;
  const auto hurry = rounds_->hurry();
  const auto explain = [this] {
    std::string missing = group_.name_missing_rank ? group_.name_missing_rank() : "";
    if (!missing.empty()) return missing;
    return cat("This rank last waited for rank ",
               rounds_->read([](const Rounds::State& state) { return state.awaited_rank; }),
               ". If a node's disk or link is only slow, raise ring.timeout");
  };
  // While other ranks are copying, this one sees no sign of it.
  Deadline usual({stall_s.value_or(context_.session.opened().config.timeout_s), timeout, on_wait_, explain});
  Deadline longest({stall_s.value_or(group_.long_timeout_s()), {}, {}, explain});
  for (std::uint64_t ticks = 0; !context_.threads.wait(
           [&] { return rounds_->has_ended() || rounds_->read(is_over); }, kHookPeriod_s, kHookPeriod_s);) {
    const auto [progress, is_copying] =
        rounds_->read([](const Rounds::State& state) { return std::pair(state.progress, state.is_copying); });
    ticks += is_copying ? 1 : 0;
    usual.check(progress + progress_ + ticks, what);
    if (is_copying || stall_s) longest.check(progress + progress_, what);
  }
  return rounds_->read(is_over);
}

void Peers::throw_rounds_ended() const {
  if (const auto failure = rounds_->failure()) throw_error(failure->code, failure->message);
  fail(ErrorCode::not_found,
       "another rank has closed the run before all nodes had written this one's last snapshot");
}

void Peers::flush(Timeout timeout) {
  if (!rounds_) return;
  const std::uint64_t saves = rounds_->copier().saves();
  const auto [rounds, calm_rounds] =
      rounds_->read([](const Rounds::State& state) { return std::pair(state.rounds, state.calm_rounds); });
  // A rank that flushes alone may be a save ahead of the others. Then two rounds show that nothing is left.
  const auto is_copied = [saves, calm_rounds = calm_rounds](const Rounds::State& state) {
    return state.calm_saves >= saves || state.calm_rounds > calm_rounds + 1;
  };
  if (!own_disks() && context_.config.copies == 0) {
    const auto failure = failure_in([&] { wait(is_copied, "the other nodes", timeout, kShortWait_s); });
    if (failure && failure->code != ErrorCode::timeout) throw_error(failure->code, failure->message);
    return;
  }
  if (!own_disks()) {
    if (!wait(is_copied, "the copies on other nodes", timeout) && rounds_->failure()) throw_rounds_ended();
    return;
  }
  // Other threads may go on saving, so it waits only for what is owed by now.
  std::set<CheckpointId> owed;
  for (const auto& [slot, state] : context_.session.snapshots()) {
    if (const auto header = state.awaits_nodes() ? slot->header(state.sequence) : std::nullopt)
      owed.insert(header->id);
  }
  rounds_->read([&owed](const Rounds::State& state) {
    return owed.insert(state.awaited.begin(), state.awaited.end()), true;
  });
  const auto is_written = [&](const Rounds::State& state) {
    return !state.is_recovering && std::ranges::none_of(owed, [&](const CheckpointId& id) {
      const auto view = find_step(context_.session, id);
      return (view && view->state.awaits_nodes()) || std::ranges::count(state.awaited, id) > 0;
    });
  };
  std::optional<protocol::Failure> failure;
  wait(
      [&, rounds = rounds](const Rounds::State& state) {
        // The round that is under way may have begun before this call.
        if (state.rounds <= rounds + 1) return false;
        failure = state.write_failure;
        return failure || (is_copied(state) && is_written(state));
      },
      "the other nodes to write their parts", timeout);
  if (failure) throw_error(failure->code, failure->message);
  if (!rounds_->read(is_written)) throw_rounds_ended();
}

bool Peers::wait_until_durable(const Ticket& ticket, Timeout timeout, std::optional<double> stall_s) {
  const std::uint64_t rounds = rounds_->read([](const Rounds::State& state) { return state.rounds; });
  std::optional<protocol::Failure> failure;
  bool is_durable = false;
  const auto is_decided = [&](const Rounds::State& state) {
    is_durable = state.agreed.contains(ticket.id);
    const auto view = context_.session.find_snapshot(ticket.sequence);
    if (!is_durable && state.rounds > rounds + 1) failure = state.write_failure;
    return is_durable || failure ||
           (!(view && view->state.awaits_nodes()) && std::ranges::count(state.awaited, ticket.id) == 0);
  };
  const bool is_over =
      wait(is_decided, cat("the other nodes to write step ", ticket.id.step), timeout, stall_s);
  if (is_durable) return true;
  if (failure) throw_error(failure->code, failure->message);
  if (!is_over || rounds_->failure()) throw_rounds_ended();
  return false;
}

void Peers::wait_for_uploads() {
  const std::uint64_t failures =
      rounds_->read([](const Rounds::State& state) { return state.upload_failures; });
  wait(
      [failures](const Rounds::State& state) {
        return !state.is_uploading || state.upload_failures > failures + 1;
      },
      "the upload to the remote", {});
  const auto [is_uploading, failure] = rounds_->read(
      [](const Rounds::State& state) { return std::pair(state.is_uploading, state.upload_failure); });
  if (failure) throw_error(failure->code, failure->message);
  if (is_uploading) throw_rounds_ended();
}

std::vector<CheckpointInfo> Peers::history() const {
  Inventory history = *rounds_->read([](const Rounds::State& state) { return state.history; });
  for (const auto& [id, marks] : read_all_marks(*context_.disk)) history.add_marks(id, marks);
  std::vector<CheckpointInfo> infos;
  for (const auto& [id, entry] : history.entries(&KnownStep::is_checkpoint))
    infos.push_back(entry.record.info(context_.disk->root(), entry.marks));
  return infos;
}

std::optional<CheckpointInfo> Peers::info_of(const CheckpointId& id) const {
  const auto history = rounds_->read([](const Rounds::State& state) { return state.history; });
  const KnownStep* step = history->find_whole(id);
  if (step == nullptr) return std::nullopt;
  Marks marks = history->marks_of(id);
  marks.add(read_marks(*context_.disk, id));
  return KnownStep(*step).whole_record().info(context_.disk->root(), marks);
}

void Peers::stop() {
  if (rounds_) rounds_->stop();
  server_.stop();
  if (rounds_) rounds_->copier().disconnect();
}

void Peers::close(bool together, bool copies_are_needed) {
  if (!rounds_) return;
  if (together) {
    rounds_->leave();
    failure_in(
        [this] { wait([](const Rounds::State&) { return false; }, "the other ranks", {}, kShortWait_s); });
  }
  rounds_->stop();
  rounds_->copier().close(copies_are_needed);
  stop();
}

}  // namespace ckptd
