#include "libclient/capture/saver.hpp"

#include <algorithm>

#include "common/os/assert.hpp"
#include "common/os/scope.hpp"
#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "store/format/baseline.hpp"

namespace ckptd {
namespace {

std::uint64_t newest_sequence(const Session& session) {
  const auto snapshots = session.snapshots();
  return snapshots.empty() ? 0 : snapshots.back().state.sequence;
}

void begin_attempt(Session& session, const protocol::Begin& request) {
  auto answer = session.request(request, "the daemon to begin an attempt");
  answer_of<protocol::Begun>(answer);
}

}  // namespace

Saver::Saver(Session& session, const Group& group, Peers& peers, Recorder& recorder, AlarmReporter& reporter,
             protocol::ClientConfig config, std::optional<DeviceMesh> mesh, Warn warn)
    : session_(session),
      group_(group),
      peers_(peers),
      recorder_(recorder),
      reporter_(reporter),
      config_(std::move(config)),
      warn_(std::move(warn)),
      mesh_(std::move(mesh)),
      timeline_(newest_sequence(session)),
      alarms_(config_.health, group.rank()),
      overhead_(config_.overhead),
      allowance_(config_.overhead),
      room_(session, warn_, peers.duty(), [&peers] { return peers.shows_progress(); }) {
  if (group.size() > 1) agreement_.emplace(group, session);
  group.together([&] {
    planner_.emplace(session, room_, config_, agreement_ ? std::optional(session.rank()) : std::nullopt);
  });
}

std::shared_ptr<Ticket> Saver::save(std::int64_t step, const Value& state, const SaveOptions& options,
                                    SaveExtras extras) {
  if (extras.mesh) mesh_ = extras.mesh;
  // A final state that repeats the last step keeps that step's metrics, so that it can still rank best.
  const bool repeats = extras.is_final && timeline_.newest() && timeline_.newest()->id.step == step;
  Offer offer =
      make_offer(step, state, repeats ? timeline_.newest_options() : options, extras.is_final, nullptr);
  return capture(std::move(offer), options, std::move(extras), nullptr);
}

std::unique_ptr<SlotLoan> Saver::borrow(std::uint64_t size_bytes, bool wait) {
  const std::uint64_t room_for_description = size_bytes / 32 + kMiB;
  // A rank without a loan could not tell the others of its skip.
  const auto patience = wait || agreement_ ? Room::Patience::waits : Room::Patience::takes_what_is_free;
  auto loan = room_
                  .take({.need = {.slot_bytes = size_bytes + room_for_description, .may_stream = false},
                         .patience = [patience] { return patience; }})
                  .loan;
  has_lent_ = true;
  if (!loan) ++session_.control()->skips;
  return loan;
}

std::shared_ptr<Ticket> Saver::publish(std::unique_ptr<SlotLoan> loan, std::int64_t step, const Value& state,
                                       const SaveOptions& options, double began_at_s) {
  Offer offer = make_offer(step, state, options, false, loan.get());
  if (const std::uint64_t size_bytes = offer.layout.data_bytes + offer.layout.slot_bytes();
      size_bytes > loan->slot().capacity()) {
    fail(ErrorCode::out_of_memory, "the state takes ", format_bytes(size_bytes), ", and the loan has ",
         format_bytes(loan->slot().capacity()), ". Ask for a larger one");
  }
  return capture(std::move(offer), options, {began_at_s}, std::move(loan));
}

void Saver::reserve(const Value& state, std::uint64_t growth_bytes, bool wait_for_answer) {
  const SlotLayout layout = lay_out(flatten_noting_device(state), {}, mesh_, nullptr);
  growth_bytes = std::min(growth_bytes, 2 * limits::kStateBytes);
  if (!pending_) planner_->adopt_newest();
  if (!has_lent_) room_.set_hope(planner_->least(layout));
  room_.reserve(has_lent_
                    ? protocol::Demand{.slot_bytes = layout.data_bytes + layout.slot_bytes() + growth_bytes,
                                       .may_stream = false}
                    : planner_->estimate(layout, growth_bytes),
                wait_for_answer);
}

FlatTree Saver::flatten_noting_device(const Value& state) {
  FlatTree tree = flatten(state);
  if (const auto device = first_device(tree)) session_.use_device(*device);
  return tree;
}

Saver::Offer Saver::make_offer(std::int64_t step, const Value& state, const SaveOptions& options,
                               bool is_final, SlotLoan* loan) {
  CKPTD_ASSERT(!pending_);
  check_metrics(options.metrics);
  SlotLayout layout = lay_out(flatten_noting_device(state), options, mesh_, loan);
  arrive_at(step, options.metrics);
  return {step, std::move(layout), options.persist, is_final};
}

Admission Saver::admission(bool is_slot_counted) {
  const protocol::Grant grant = session_.grant();
  if (grant.slots != 1) return Admission::kept;
  const bool may_write =
      allowance_.has_room(1e-6 * static_cast<double>(session_.control()->write_us), session_.wall_s());
  return may_write && !grant.streams && (!is_slot_counted || room_.has_free_slot()) ? Admission::written
                                                                                    : Admission::skipped;
}

Agreement::Outlook Saver::outlook(bool is_slot_counted) {
  const Cause timer = session_.control()->wants_snapshot != 0 ? Cause::timed : Cause::none;
  return {alarms_.waiting() != Cause::none ? alarms_.waiting() : timer,
          static_cast<std::int64_t>(admission(is_slot_counted))};
}

SaveDecision Saver::decide(const Offer& offer) {
  const Agreement::Outlook own = outlook(false);
  const Agreement::Outlook& job = agreement_ ? agreement_->outlook() : own;
  // Ranks hear of an alarm one save late, when the three slots hold its step and the two before. A rollback
  // needs the oldest, which is free a little sooner than the next.
  const bool may_roll_back = agreement_ && reporter_.has_threat() && session_.grant().slots == 3 &&
                             std::ranges::any_of(session_.snapshots(), [](const SlotView& view) {
                               return view.state.protect && view.state.busy();
                             });
  return decide_save(config_,
                     {.step = offer.step,
                      .previous_step = timeline_.previous_step(),
                      .is_demanded = offer.is_demanded,
                      .is_final = offer.is_final,
                      .has_alarm = alarms_.waiting() != Cause::none,
                      .among_ranks = agreement_.has_value(),
                      .devices_have_room = devices_have_room_,
                      .admission = static_cast<Admission>(std::max(own.restriction, job.restriction)),
                      .urge = job.wish,
                      .streams = session_.grant().streams,
                      .may_roll_back = may_roll_back});
}

Room::Taken Saver::find_room(Offer& offer, const SaveOptions& options, const SaveExtras& extras) {
  using Patience = Room::Patience;
  const SlotLayout& layout = offer.layout;
  CapturePlan& plan = offer.plan;
  offer.decision = decide(offer);
  if (offer.decision.is_skipped || (!offer.decision.waits_for_slot && !room_.has_free_slot())) return {};

  const std::uint64_t slot_bytes = layout.slot_bytes() + (extras.late_metrics ? kLateMetricsBytes : 0);
  has_lent_ = has_lent_ && layout.data_bytes + slot_bytes <= session_.grant().slot_bytes;
  const double planning_at_s = monotonic_seconds();
  plan = has_lent_ ? CapturePlanner::plain(layout)
                   : planner_->plan(layout, options.guarded, group_.long_timeout_s());
  auto& replicas = planner_->replicas();
  if (replicas) replicas->abstain();
  offer.planning_s = monotonic_seconds() - planning_at_s - (replicas ? replicas->waited_s() : 0);
  if (!has_lent_) room_.set_hope(plan.deal.had_all_ranks ? std::nullopt : planner_->least(layout));
  if (!plan.deal.divergence.empty()) {
    const auto alarm = CauseSet().set(static_cast<std::size_t>(Cause::replicas_differ));
    if (config_.health.enabled) raise(offer.step, {alarm, Cause::replicas_differ});
    warn_(plan.deal.divergence);
  }

  const bool alarms_come_late = config_.health.enabled && (agreement_ || extras.late_metrics);
  LateAlarm late_alarm = alarms_come_late ? LateAlarm::possible : LateAlarm::none;
  if (agreement_ && reporter_.has_threat()) late_alarm = LateAlarm::heard;
  Room::Taken room = room_.take(
      {.need = has_lent_ ? protocol::Demand{.slot_bytes = layout.data_bytes + slot_bytes, .may_stream = false}
                         : protocol::Demand{slot_bytes, plan.held_bytes, plan.chunks.changed_bytes},
       .chunks = has_lent_ ? nullptr : &plan.chunks,
       .patience =
           [&] {
             complete_pending();  // a signal handler may have saved during the wait
             if (plan.generation != room_.generation()) plan.unshare();
             offer.decision = decide(offer);
             if (offer.decision.is_skipped) return Patience::gives_up;
             return offer.decision.waits_for_slot ? Patience::waits : Patience::takes_what_is_free;
           },
       .unshare = [&plan] { return plan.unshare(); },
       .late_alarm = late_alarm});
  if (!room.loan) return room;
  planner_->on_placed();
  if (has_lent_) plan.place_in(room.loan->slot(), layout);
  return room;
}

std::shared_ptr<Ticket> Saver::capture(Offer offer, const SaveOptions& options, SaveExtras extras,
                                       std::unique_ptr<SlotLoan> loan) {
  const std::int64_t step = offer.step;
  timeline_.on_offered(step);
  const double waiting_at_s = monotonic_seconds();
  // Ranks must number their snapshots alike, whichever of them skips.
  auto id = agreement_ ? std::optional(next_id(step)) : std::nullopt;
  std::shared_ptr<Ticket> ticket;
  const AtScopeExit end_stream([this] { streaming_.reset(); });  // its tensors do not outlast this call
  if (id) planner_->replicas()->begin(*id);
  try {
    if (unsent_begin_) begin_attempt(session_, protocol::Begin(*unsent_begin_));
    unsent_begin_.reset();
    Room::Taken room{std::move(loan)};
    if (room.loan) {
      offer.decision = decide(offer);
      // The work of filling it is done, so it is not skipped.
      if (offer.decision.is_skipped) offer.decision = {Cause::timed};
      offer.plan = CapturePlanner::plain(offer.layout);
      offer.plan.place_in(room.loan->slot(), offer.layout);
      if (id) planner_->replicas()->abstain();
    } else {
      room = find_room(offer, options, extras);
    }
    if (room.loan) {
      if (!id) id = next_id(step);
      // Waiting for memory, the disk or other ranks is no part of what a snapshot usually costs.
      const double began_at_s = extras.began_at_s + monotonic_seconds() - waiting_at_s - offer.planning_s;
      pending_ = start_copy(std::move(offer), *id, std::move(room), options, extras);
      pending_->stall_s = monotonic_seconds() - began_at_s;
      ticket = pending_->snapshot.ticket();
    }
  } catch (const std::exception&) {
    if (id) {
      propose(*id, nullptr);
      report_alarms();  // as the other ranks do, or this one alone would ask for the next save
    }
    throw;
  }
  if (ticket) {
    if (!pending_->snapshot.is_in_background()) complete_pending();
    overhead_.on_save_returned(monotonic_seconds());
    session_.wait_connected();  // only then does the snapshot outlive this process
  } else {
    if (id) propose(*id, nullptr);
    ++session_.control()->skips;
    room_.tidy();
  }
  recorder_.on_save(ticket == nullptr);
  peers_.report(warn_);
  // A failure reaches the ranks at different times. It waits for the next call, so that all hear the alarms.
  if (agreement_ && reporter_.has_news()) return ticket;
  raise_drop();
  session_.raise_write_failure();
  return ticket;
}

std::shared_ptr<Saver::Pending> Saver::start_copy(Offer offer, const CheckpointId& id, Room::Taken room,
                                                  const SaveOptions& options, SaveExtras& extras) {
  using protocol::CaptureMode;
  StateCopy::Options how{.threads = config_.copy_threads, .device_timeout_s = group_.long_timeout_s()};
  if (offer.decision.mode == CaptureMode::overlap) how.guarded = options.guarded;
  if (offer.decision.mode == CaptureMode::device) how.buffers = &buffers_;
  auto ticket = std::make_shared<Ticket>(Ticket{timeline_.next_sequence(), id});
  std::shared_ptr<Pending> pending(
      new Pending{{session_, std::move(room), std::move(offer.layout), std::move(offer.plan),
                   std::move(ticket), how, std::move(extras.late_metrics)},
                  offer.decision.cause,
                  std::move(extras.find_change)});
  PendingSnapshot& snapshot = pending->snapshot;
  const StateCopy* copy = snapshot.copy();
  if (copy == nullptr) return pending;
  if (copy->lacked_room()) {
    devices_have_room_ = false;
    warn_(
        "a GPU has no room for a second copy of the state, so `save` blocks from now on. Free some of its "
        "memory, or change ring.capture");
  }
  if (!copy->can_wait() || copy->lacked_room()) return pending;
  // Nothing can spoil a copy in the device's buffer, so it need not wait for the trainer to be published.
  if (offer.decision.mode == CaptureMode::device) {
    snapshot.read_late_metrics();
    describe(*pending);
  }
  pending->wait_is_stall = !copy->waits_on_device();
  snapshot.continue_in_background();
  return pending;
}

CheckpointId Saver::next_id(std::int64_t step) {
  using Transition = Timeline::Transition;
  const Transition transition = timeline_.transition_to(step);
  protocol::Begin request{.parent = timeline_.parent()};
  if (transition == Transition::begin && agreement_) {
    unsent_begin_ = request;
  } else if (transition == Transition::begin) {
    begin_attempt(session_, request);
  } else if (transition != Transition::none) {
    // Rank 0 begins the new attempt, and the others join it.
    request.after_attempt = timeline_.last_attempt();
    group_.together([&] {
      if (group_.rank() == 0) begin_attempt(session_, request);
    });
    request.join = group_.share(session_.attempt());
    // Where each node has a directory of its own, its first rank has to begin it there.
    for (const bool leading : {true, false}) {
      if (leading && !peers_.own_disks()) continue;
      group_.together([&] {
        if (group_.rank() != 0 && (session_.rank() == 0) == leading) begin_attempt(session_, request);
      });
    }
    unsent_begin_.reset();
    recorder_.on_attempt_begun();
  }
  if (transition == Transition::back_to_lower_step) alarms_.forget_history();
  return timeline_.assign_id(session_.attempt().number, step);
}

void Saver::describe(Pending& pending) {
  PendingSnapshot& snapshot = pending.snapshot;
  const Ticket& ticket = *snapshot.ticket();
  if (snapshot.has_late_metrics()) observe(ticket.id.step, snapshot.layout().description.metrics);
  const Cause cause =
      is_regular(pending.cause) || alarms_.waiting() == Cause::none ? pending.cause : alarms_.waiting();
  snapshot.describe(session_.new_header(ticket.id, snapshot.layout().data_bytes),
                    {.phase = Phase::ready,
                     .owed = cause != Cause::none,
                     .cause = cause,
                     .sequence = ticket.sequence,
                     .tentative = agreement_.has_value(),
                     .unsettled = peers_.settles_snapshots()});
  pending.previous_step = timeline_.set_previous_step(ticket.id.step);
  pending.alarm = alarms_.set_waiting(Cause::none);
}

void Saver::complete(bool tell_ranks) {
  const auto pending = pending_;
  if (!pending) return;
  PendingSnapshot& snapshot = pending->snapshot;
  const Ticket& ticket = *snapshot.ticket();
  const double began_at_s = monotonic_seconds();
  try {
    snapshot.finish_copy();
    // The host's signal handlers may run within these two, and complete it themselves.
    const std::string changed =
        snapshot.is_in_background() && pending->find_change ? pending->find_change() : "";
    snapshot.read_late_metrics();
    if (pending_ != pending) return;
    pending_.reset();
    if (!changed.empty()) {
      fail(ErrorCode::invalid_argument, "the snapshot of step ", ticket.id.step, " was dropped, since ",
           changed,
           " was changed before the optimizer's step. With ring.capture = \"overlap\", call `fence` before "
           "any other write to it");
    }
    if (!snapshot.is_described()) describe(*pending);
    snapshot.publish();
    if (pending->wait_is_stall) pending->stall_s += monotonic_seconds() - began_at_s;
    on_captured(*pending);
  } catch (const std::exception& error) {
    if (snapshot.stage() == PendingSnapshot::Stage::released) throw;
    // What the host throws is most likely an interrupt, which is no reason to lose a whole copy.
    const bool is_hosts = dynamic_cast<const Error*>(&error) == nullptr;
    if (is_hosts && pending_ && snapshot.is_in_background() && !std::exchange(pending->was_interrupted, true))
      throw;
    on_dropped(*pending);
  }
  const std::string refusal = snapshot.pin_refusal();
  snapshot.release();
  // After a drop, the device may still be copying into them.
  if (!devices_have_room_ || ticket.dropped) buffers_.clear();
  if (tell_ranks) propose(ticket.id, ticket.dropped || snapshot.plan().has_broken_deal ? nullptr : &ticket);
  if (baseline_disk_ != nullptr && !ticket.dropped) record_baseline(ticket);
  if (snapshot.feeder() != nullptr && !ticket.dropped) streaming_ = pending;
  room_.tidy();
  if (!refusal.empty() && !std::exchange(has_warned_of_pinning_, true)) {
    warn_(cat(
        "CUDA refused to register the ring's memory: ", refusal,
        ". Copies from the GPU are several times slower, "
        "and block. Check the limit on locked memory (ulimit -l), and that the machine has memory to spare"));
  }
}

// It has been proposed by now, so the other ranks need not wait for this one's disk.
void Saver::stream() {
  const auto pending = streaming_;
  if (!pending) return;
  Ticket& ticket = *pending->snapshot.ticket();
  const double began_at_s = monotonic_seconds();
  bool is_durable = false;
  const AtScopeExit end([&] {
    if (streaming_ != pending) return;  // a signal handler has ended it
    streaming_.reset();
    on_stalled(pending->stall_s + monotonic_seconds() - began_at_s);
    ticket.dropped = !is_durable;
    if (ticket.dropped) timeline_.on_offered(ticket.id.step);
  });
  is_durable = pending->snapshot.feeder()->run(session_, ticket);
  if (!is_durable && is_regular(pending->cause) && streaming_ == pending)
    fail(ErrorCode::not_found, "step ", ticket.id.step, " was given up before it was written");
}

void Saver::on_stalled(double stall_s) {
  overhead_.on_stall(stall_s);
  session_.control()->stall_us = static_cast<std::uint64_t>(overhead_.stall_s() * 1e6);
}

void Saver::on_captured(Pending& pending) {
  const Description& description = pending.snapshot.layout().description;
  const auto& ticket = pending.snapshot.ticket();
  timeline_.on_captured(ticket, {description.metrics,
                                 description.metadata == "null" ? Value() : from_json(description.metadata)});
  alarms_.on_captured(ticket->sequence, ticket->id.step, description.metrics);
  if (pending.snapshot.feeder() != nullptr) return;
  planner_->on_captured(pending.snapshot.layout(), pending.snapshot.plan());
  on_stalled(pending.stall_s);
}

void Saver::record_baseline(const Ticket& ticket) {
  const auto view = session_.find_snapshot(ticket.sequence);
  if (!view) return;
  Disk& disk = *std::exchange(baseline_disk_, nullptr);
  if (view->state.streamed) return;  // it is the first checkpoint too
  try {
    const Snapshot first = view->slot->snapshot(session_.ring().segments);
    write_baseline(disk, session_.rank(), first.description,
                   find_nonfinite(first.description.arrays, first.chunks, config_.copy_threads));
  } catch (const Error& error) {
    warn_(cat("a tensor that turns to NaN before the first checkpoint will not count as unhealthy: ",
              error.what()));
  }
}

void Saver::on_dropped(Pending& pending) {
  pending_.reset();
  pending.snapshot.ticket()->dropped = true;
  drop_ = std::current_exception();
  if (pending.snapshot.is_described()) timeline_.set_previous_step(pending.previous_step);
  if (alarms_.waiting() == Cause::none) alarms_.set_waiting(pending.alarm);
}

void Saver::raise_drop() {
  if (drop_) std::rethrow_exception(std::exchange(drop_, nullptr));
}

bool Saver::complete_pending_alone(bool tell_ranks) {
  stream();
  if (!pending_) return false;
  // The GPU may hang in a collective with a rank that is lost.
  if (StateCopy* copy = pending_->snapshot.copy(); copy != nullptr && agreement_) copy->give_up_in(2);
  complete(tell_ranks);
  return !tell_ranks;
}

void Saver::release() {
  pending_.reset();
  planner_->release();
  buffers_.clear();
}

void Saver::propose(const CheckpointId& id, const Ticket* ticket) {
  peers_.on_saved(id, ticket != nullptr ? ticket->sequence : 0);
  if (!agreement_) return;
  planner_->replicas()->abstain();
  timeline_.set_previous_step(id.step);
  if (ticket == nullptr) session_.control()->skipped_below_step = id.step + (id.step < INT64_MAX ? 1 : 0);
  // A slot that has just been filled may well be free again by the next save.
  agreement_->propose(id, ticket != nullptr ? ticket->sequence : 0, outlook(ticket == nullptr),
                      alarms_.take_news().to_values());
}

void Saver::synchronize() {
  complete_pending();
  const auto result = agreement_ ? agreement_->finish_proposal() : std::nullopt;
  if (!result) return;
  reporter_.add(AlarmNews::from_values(result->extra), session_.attempt().number, timeline_.parent());
  if (result->whole) return timeline_.on_whole();
  timeline_.on_skipped_by_some_rank(result->step);
  // An alarm that asked for this step on any rank now asks for the next on all.
  if (result->cause > Cause::before_trouble) alarms_.set_waiting(result->cause);
}

void Saver::observe(std::int64_t step, const Metrics& metrics) {
  recorder_.on_metrics(step, metrics);
  const auto verdict = alarms_.judge(step, metrics, monotonic_seconds());
  // It may be among those to protect, and must not pass for the answer to this alarm.
  if (verdict.alarms.any()) complete_pending();
  raise(step, verdict);
}

void Saver::pass_on(const AlarmNews& news) {
  const std::int64_t step = recorder_.last_step().value_or(0);
  reporter_.add(news, timeline_.attempt_at(step, session_.attempt().number), timeline_.parent());
}

std::vector<std::string> Saver::report_alarms() {
  if (!agreement_) pass_on(alarms_.take_news());
  return reporter_.report([this] { return alarms_.take_figures(); }, timeline_.parent());
}

void Saver::agree_on_alarms() {
  pass_on(AlarmNews::from_values(group_.max(alarms_.take_news().to_values())));
  report_alarms();
}

void Saver::on_rolled_back(const CheckpointId& target) {
  // Trouble that raised no alarm has protected nothing, and the run now depends on this state.
  const auto held = session_.find_snapshot(target);
  if (!group_.any(!held || held->state.durable)) {
    session_.owe(held->state.sequence, Cause::before_trouble, true);
    session_.notify(protocol::Wake{});
  }
  timeline_.roll_back_to(target);
  alarms_.rearm_at(target.step);
  reporter_.on_rolled_back(target, timeline_.attempt_at(target.step, session_.attempt().number));
}

void Saver::raise(std::int64_t step, const HealthMonitor::Verdict& verdict) {
  alarms_.raise(step, verdict);
  if (!threatens_weights(gravest_of(verdict.alarms))) return;
  // Oldest first, which is the order in which the daemon must write them.
  for (const std::uint64_t sequence : alarms_.mark_trouble(step))
    session_.owe(sequence, Cause::before_trouble, true);
  session_.notify(protocol::Wake{});
}

void Saver::arrive_at(std::int64_t step, const Metrics& metrics) {
  if (timeline_.go_back_for(step)) {
    alarms_.forget_history();
    alarms_.set_waiting(Cause::none);
  }
  session_.control()->newest_step_seen = step;
  recorder_.on_step(step, timeline_.attempt_at(step, session_.attempt().number), timeline_.parent());
  observe(step, metrics);
}

bool Saver::should_checkpoint(std::int64_t step, const Metrics& metrics) {
  if (agreement_) complete_pending();  // every rank must start its reductions in the same order
  if (agreement_ && agreement_->proposed_step() != step) synchronize();
  arrive_at(step, metrics);
  if (!pending_ && session_.grant().slots == 1) room_.tidy();
  const double now_s = monotonic_seconds();
  const Agreement::Outlook own = outlook(true);
  const auto admits = [&own](Admission most) { return own.restriction <= static_cast<std::int64_t>(most); };
  const bool scheduled = is_scheduled(config_.schedule, timeline_.previous_step(), step);
  if (!agreement_) {
    // Asking for a save that would be skipped is of no use.
    const bool has_room = admits(Admission::kept) || session_.grant().streams || room_.has_free_slot();
    const bool is_needed = own.wish != Cause::none && has_room;
    return scheduled || is_needed || (admits(Admission::written) && overhead_.allows_at(now_s));
  }
  // Only a save tells the trainer of an alarm.
  const bool has_news = reporter_.has_threat() && timeline_.previous_step() != step;
  const double step_s = overhead_.measure_step(step, now_s);
  return agreement_->wants_snapshot(step, own,
                                    admits(Admission::written) && overhead_.allows_at(now_s + step_s),
                                    admits(Admission::kept) && overhead_.allows_every(step_s)) ||
         scheduled || has_news;
}

}  // namespace ckptd
