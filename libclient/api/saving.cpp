// The half of Client that runs at every step.

#include <algorithm>

#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "libclient/api/client.hpp"

namespace ckptd {
namespace {

// Room for metrics that are not known yet, and for the description of a loan.
constexpr std::uint64_t kLateMetricsBytes = 128 * kKiB;
constexpr std::uint64_t kLoanSlackBytes = kMiB;
// A step's loss is computed before its update, so the last snapshot before an alarm may be ruined already.
constexpr std::size_t kProtectedSnapshots = 2;

}  // namespace

bool Client::is_scheduled(std::int64_t step) const {
  return step > 0 &&
         config_.schedule.due(previous_step_ && *previous_step_ <= step ? *previous_step_ : step - 1, step);
}

Prepared Client::prepare(std::int64_t step, const Value& state, const SaveOptions& options, SlotLoan* loan) {
  if (step < 0) fail(ErrorCode::invalid_argument, "the step is ", step, ", and cannot be negative");
  if (!may_save_) {
    fail(ErrorCode::invalid_argument, "the run in ", in_quotes(disk_->root()),
         " already holds checkpoints. Call `restore` first to resume it, or open it with `fresh` to start "
         "over");
  }
  check_metrics(options.metrics);
  Prepared prepared{flatten(state)};
  note_device(prepared.tree);
  prepared.data_bytes = loan != nullptr ? loan->place(prepared.tree) : place_arrays(prepared.tree, 0);
  const bool plain = options.metadata.is(Value::Kind::none);
  prepared.description = {std::move(prepared.tree.tree), std::move(prepared.tree.arrays), options.metrics,
                          plain ? "null" : bounded_json(options.metadata, "metadata")};
  if (mesh_) prepared.description.mesh = {mesh_->axis_names, mesh_->axis_sizes};
  check_mesh(prepared.description.mesh);
  prepared.encoded = encode(prepared.description);
  if (prepared.encoded.size() + kLateMetricsBytes > limits::kDescriptionBytes) {
    fail(ErrorCode::invalid_argument, "the state's keys and shapes take more than ",
         format_bytes(limits::kDescriptionBytes));
  }
  if (is_scheduled(step)) prepared.cause = Cause::scheduled;
  if (options.persist) prepared.cause = Cause::demanded;
  control_page(*session_->control()).newest_step_seen = step;
  observe(step, options.metrics);
  return prepared;
}

Save Client::save(std::int64_t step, const Value& state, const SaveOptions& options, const Extras& extras) {
  const double began_at_s = extras.began_at_s > 0 ? extras.began_at_s : monotonic_seconds();
  const auto lock = enter();
  const double settling_at_s = monotonic_seconds();
  claim_ring();
  settle();
  const double waited_s = monotonic_seconds() - settling_at_s;
  if (extras.mesh) mesh_ = extras.mesh;
  // A final state that repeats the last step keeps that step's metrics, so that it can still rank best.
  const bool repeats = extras.is_final && newest_ && newest_->id.step == step;
  Prepared prepared = prepare(step, state, repeats ? newest_options_ : options, nullptr);
  if (extras.is_final) prepared.cause = Cause::closing;
  const std::uint64_t size =
      prepared.data_bytes + prepared.encoded.size() + (extras.late_metrics ? kLateMetricsBytes : 0);

  Extras timed = extras;
  timed.began_at_s = began_at_s + waited_s;
  const bool wait = is_regular(prepared.cause);
  return offer(step, std::move(prepared), options, std::move(timed),
               [&] { return SlotLoan::acquire(*session_, size, wait); });
}

Save Client::offer(std::int64_t step, Prepared prepared, const SaveOptions& options, Extras extras,
                   const std::function<std::unique_ptr<SlotLoan>()>& take_slot) {
  skipped_step_ = step;  // until it is captured
  const double waiting_at_s = monotonic_seconds();
  // Ranks must number their snapshots alike, whichever of them skips.
  auto id = agreement_ ? std::optional(next_id(step)) : std::nullopt;
  std::shared_ptr<Ticket> ticket;
  try {
    if (auto loan = take_slot()) {
      if (!id) id = next_id(step);
      // Waiting for memory or for the disk is no part of what a snapshot usually costs.
      extras.began_at_s += monotonic_seconds() - waiting_at_s;
      ticket = std::make_shared<Ticket>(Ticket{sequence_ + 1, *id});
      auto flight = std::make_shared<Flight>(*session_, std::move(loan), std::move(prepared), ticket);
      flight->late_metrics = std::move(extras.late_metrics);
      flight->find_change = std::move(extras.find_change);
      launch(*flight, options);
      captured_at_s_ = monotonic_seconds();
      flight->stall_s = captured_at_s_ - extras.began_at_s;
      flight_ = std::move(flight);
    }
  } catch (const std::exception&) {
    if (id) propose(*id, nullptr);
    throw;
  }
  if (ticket) {
    if (!flight_->is_in_background()) land();
    session_->wait_connected();  // only then does the snapshot outlive this process
  } else {
    if (id) propose(*id, nullptr);
    ++control_page(*session_->control()).skips;
  }
  raise_drop();
  session_->raise_write_failure();
  return {shared_from_this(), ticket};
}

void Client::launch(Flight& flight, const SaveOptions& options) {
  Capture::Options how{.threads = config_.copy_threads, .device_timeout_s = group_.long_timeout_s()};
  // An overlapped snapshot may have to be dropped, which one that is owed never is. Among ranks, one that is
  // owed must be proposed at once, since a rank may wait for it alone.
  const bool owed = flight.prepared.cause != Cause::none || alarm_ != Cause::none;
  if (overlaps() && !owed) how.guarded = options.guarded;
  if (config_.capture == protocol::CaptureMode::device && !spare_refused_ && !(owed && agreement_))
    how.buffers = spare_.get();
  const Capture& capture = flight.start_copy(how);
  if (capture.lacked_room()) {
    spare_refused_ = true;
    warn_(
        "a GPU has no room for a second copy of the state, so `save` blocks from now on. Free some of its "
        "memory, or change ring.capture");
  }
  if (!capture.can_wait() || capture.lacked_room()) return;
  // Nothing can spoil a copy in spare memory, so it need not wait for the trainer to be published.
  if (how.buffers != nullptr) {
    flight.read_late_metrics();
    seal(flight);
  }
  flight.wait_is_stall = !capture.waits_on_device();
  flight.go_on_in_background();
}

void Client::seal(Flight& flight) {
  const Prepared& prepared = flight.prepared;
  const Ticket& ticket = *flight.ticket;
  if (flight.has_late_metrics) judge(ticket.id.step, prepared.description.metrics);
  const Cause cause = prepared.cause != Cause::none ? prepared.cause : alarm_;
  flight.seal({ticket.id, session_->attempt().nonce, group_.rank(), group_.size(), wall_seconds(),
               prepared.data_bytes},
              {.phase = Phase::ready,
               .owed = cause != Cause::none,
               .cause = cause,
               .sequence = ticket.sequence,
               .tentative = agreement_.has_value()});
  flight.previous_step = std::exchange(previous_step_, ticket.id.step);
  flight.alarm = std::exchange(alarm_, Cause::none);
}

void Client::land(bool alone) {
  const auto flight = flight_;
  if (!flight) return;
  const auto ticket = flight->ticket;
  const double began_at_s = monotonic_seconds();
  try {
    flight->finish_copy();
    // The host's signal handlers may run within these two, and land it themselves.
    const std::string changed =
        flight->is_in_background() && flight->find_change ? flight->find_change() : "";
    flight->read_late_metrics();
    if (flight_ != flight) return;
    flight_.reset();
    if (!changed.empty()) {
      fail(ErrorCode::invalid_argument, "the snapshot of step ", ticket->id.step, " was dropped, since ",
           changed,
           " was changed before the optimizer's step. With ring.capture = \"overlap\", call `fence` before "
           "any other write to it");
    }
    if (!flight->is_sealed()) seal(*flight);
    flight->publish();
    if (flight->wait_is_stall) flight->stall_s += monotonic_seconds() - began_at_s;
    if (!flight->is_in_background()) captured_at_s_ = monotonic_seconds();
    note_captured(*flight);
  } catch (const std::exception& error) {
    // What the host throws is most likely an interrupt, which is no reason to lose a whole copy.
    const bool is_hosts = dynamic_cast<const Error*>(&error) == nullptr;
    if (flight->is_over() ||
        (is_hosts && flight_ && flight->is_in_background() && !std::exchange(flight->was_interrupted, true)))
      throw;
    flight_.reset();
    ticket->dropped = true;
    drop_ = std::current_exception();
    if (flight->is_sealed()) previous_step_ = flight->previous_step;
    if (alarm_ == Cause::none) alarm_ = flight->alarm;
  }
  flight->let_go();
  if (spare_refused_ || ticket->dropped) spare_->clear();
  if (!alone) propose(ticket->id, ticket->dropped ? nullptr : ticket.get());
}

void Client::note_captured(Flight& flight) {
  const Description& description = flight.prepared.description;
  const std::int64_t step = flight.ticket->id.step;
  sequence_ = flight.ticket->sequence;
  newest_ = flight.ticket;
  newest_options_ = {description.metrics,
                     description.metadata == "null" ? Value() : from_json(description.metadata)};
  skipped_step_.reset();
  if (const std::string refusal = flight.pin_refusal();
      !refusal.empty() && !std::exchange(warned_of_pinning_, true)) {
    warn_(cat(
        "CUDA refused to register the ring's memory: ", refusal,
        ". Copies from the GPU are several times slower, "
        "and block. Check the limit on locked memory (ulimit -l), and that the machine has memory to spare"));
  }
  if (loss_is_finite(description.metrics) && step != troubled_step_)
    untroubled_.emplace_back(sequence_, step);
  if (untroubled_.size() > limits::kSlots) untroubled_.pop_front();
  stall_s_ = smoothed(stall_s_, flight.stall_s);
  control_page(*session_->control()).stall_us = static_cast<std::uint64_t>(stall_s_ * 1e6);
}

void Client::raise_drop() {
  if (drop_) std::rethrow_exception(std::exchange(drop_, nullptr));
}

void Client::fence() {
  if (process_ != ::getpid()) return;
  const std::lock_guard lock(mutex_);
  land();
  raise_drop();
}

const Group& Client::group() {
  if (process_ != ::getpid()) return group_;
  const std::lock_guard lock(mutex_);
  land();
  return group_;
}

void Client::propose(const CheckpointId& id, const Ticket* ticket) {
  if (!agreement_) return;
  previous_step_ = id.step;
  if (ticket == nullptr)
    control_page(*session_->control()).skipped_below_step = id.step + (id.step < INT64_MAX ? 1 : 0);
  agreement_->propose(id, ticket != nullptr ? ticket->sequence : 0);
}

void Client::settle() {
  land();
  const auto verdict = agreement_ ? agreement_->settle() : std::nullopt;
  if (!verdict) return;
  if (verdict->whole) {
    newest_whole_ = newest_;
    return;
  }
  if (newest_ != newest_whole_) newest_->missed = true;
  newest_ = newest_whole_;
  skipped_step_ = verdict->step;
  if (verdict->cause > Cause::before_trouble) alarm_ = verdict->cause;
}

std::unique_ptr<SlotLoan> Client::borrow(std::uint64_t size_bytes, bool wait) {
  const auto lock = enter();
  claim_ring();
  if (size_bytes > limits::kStateBytes)
    fail(ErrorCode::invalid_argument, "a loan is limited to ", format_bytes(limits::kStateBytes));
  settle();
  // A rank without a loan could not tell the others of its skip.
  auto loan =
      SlotLoan::acquire(*session_, size_bytes + size_bytes / 32 + kLoanSlackBytes, wait || agreement_);
  if (!loan) ++control_page(*session_->control()).skips;
  return loan;
}

Save Client::publish(std::unique_ptr<SlotLoan> loan, std::int64_t step, const Value& state,
                     const SaveOptions& options) {
  const double began_at_s = monotonic_seconds();
  const auto lock = enter();
  Prepared prepared = prepare(step, state, options, loan.get());
  if (const std::uint64_t size = prepared.data_bytes + prepared.encoded.size();
      size > loan->slot().capacity()) {
    fail(ErrorCode::out_of_memory, "the state takes ", format_bytes(size), ", and the loan has ",
         format_bytes(loan->slot().capacity()), ". Ask for a larger one");
  }
  return offer(step, std::move(prepared), options, {began_at_s}, [&loan] { return std::move(loan); });
}

CheckpointId Client::next_id(std::int64_t step) {
  const bool back = last_id_ && (went_back_ || step < last_id_->step);
  if (back || !begun_) {
    const auto begin = [&](bool turn, const std::optional<protocol::AttemptKey>& join) {
      if (!turn) return;
      auto answer = session_->request(protocol::Begin{back ? last_id_->attempt : 0, restored_, join},
                                      "the daemon to begin an attempt");
      answer_of<protocol::Begun>(answer);
    };
    if (back) {
      group_.together([&] { begin(group_.rank() == 0, std::nullopt); });
      const auto key = group_.share(session_->attempt());
      group_.together([&] { begin(group_.rank() != 0, key); });
    } else {
      begin(true, std::nullopt);
    }
    begun_ = true;
  }
  const std::uint32_t attempt = session_->attempt().number;
  if (back && !went_back_) {
    health_ = HealthMonitor(config_.health);
    untroubled_.clear();
  }
  went_back_ = false;
  const bool again = last_id_ && last_id_->attempt == attempt && last_id_->step == step;
  last_id_ = {attempt, step, again ? last_id_->repeat + 1 : 0};
  return *last_id_;
}

bool Client::owe(std::uint64_t sequence, Cause cause, bool protect) {
  const auto slots = session_->ring().slots;
  return std::any_of(slots.begin(), slots.end(),
                     [&](const auto& slot) { return slot->owe(sequence, cause, protect); });
}

void Client::observe(std::int64_t step, const Metrics& metrics) {
  const auto lock = enter();
  judge(step, metrics);
}

void Client::judge(std::int64_t step, const Metrics& metrics) {
  const Cause alarm = health_.observe(step, metrics, monotonic_seconds());
  if (alarm == Cause::none) return;
  land();  // it may be among those to protect, and must not pass for the snapshot that answers the alarm
  if (alarm_ == Cause::none || alarm < alarm_) alarm_ = alarm;
  if (!threatens_weights(alarm)) return;
  troubled_step_ = step;
  std::erase_if(untroubled_, [step](const auto& snapshot) { return snapshot.second >= step; });
  // Oldest first, which is the order in which the daemon must judge them.
  for (std::size_t i = untroubled_.size() - std::min(untroubled_.size(), kProtectedSnapshots);
       i < untroubled_.size(); ++i) {
    owe(untroubled_[i].first, Cause::before_trouble, true);
  }
  session_->notify(protocol::Wake{});
}

bool Client::should_checkpoint(std::int64_t step, const Metrics& metrics) {
  const auto lock = enter();
  if (agreement_) land();  // every rank must start its reductions in the same order
  if (agreement_ && agreement_->proposed_step() != step) settle();
  observe(step, metrics);
  const auto control = session_->control();
  control_page(*control).newest_step_seen = step;
  const double now_s = monotonic_seconds();
  const bool needed = alarm_ != Cause::none || control_page(*control).wants_snapshot != 0;
  const auto fits = [this](double since_capture_s) {
    return fits_overhead(config_.overhead, stall_s_, since_capture_s);
  };
  if (!agreement_) return is_scheduled(step) || needed || fits(now_s - captured_at_s_);
  const double step_s = asked_.first >= 0 ? now_s - asked_.second : 0;
  if (asked_.first != step) asked_ = {step, now_s};
  return agreement_->wants_snapshot(step, needed, fits(now_s + step_s - captured_at_s_), fits(step_s)) ||
         is_scheduled(step);
}

}  // namespace ckptd
