#include "libclient/client.hpp"

#include <algorithm>

#include "common/json.hpp"
#include "common/system.hpp"
#include "libclient/opening.hpp"
#include "store/history.hpp"

namespace ckptd {
namespace {

// Room for metrics that are not known yet, and for the description of a loan.
constexpr std::uint64_t kLateMetricsBytes = 128 * kKiB;
constexpr std::uint64_t kLoanSlackBytes = kMiB;
// A step's loss is computed before its update, so the last snapshot before an alarm may be ruined already.
constexpr std::size_t kProtectedSnapshots = 2;

// Remembers this process's handle on a directory, and returns the one before it.
std::shared_ptr<Client> swap_handle(const DirectoryId& directory, std::uint32_t rank,
                                    const std::shared_ptr<Client>& client) {
  static std::mutex mutex;
  static auto& handles = *new std::map<std::pair<DirectoryId, std::uint32_t>, std::weak_ptr<Client>>;
  const std::lock_guard lock(mutex);
  std::erase_if(handles, [](const auto& item) { return item.second.expired(); });
  return std::exchange(handles[{directory, rank}], client).lock();
}

std::uint64_t estimate_slot_bytes(const Value& state) {
  FlatTree tree = flatten(state);
  return place_arrays(tree, 0) + tree.tree.size() + encode(tree.arrays).size();
}

std::optional<double> seconds_of(Timeout timeout) {
  return timeout ? std::optional(timeout->count()) : std::nullopt;
}

}  // namespace

std::shared_ptr<Client> Client::open(const std::filesystem::path& directory, Options options,
                                     std::string program) {
  if (!options.on_warning) options.on_warning = warn_on_stderr;
  const auto [rank, world_size] = place_in_job(options.rank, options.world_size);
  Group group(rank, world_size, options.all_reduce_max, options.on_wait);
  protocol::Open request;
  Fd fd;
  std::shared_ptr<Disk> disk;
  group.together([&] {
    const std::string path = absolute_path(directory);
    request = open_request(path, options);
    if (options.mesh) check_mesh({options.mesh->axis_names, options.mesh->axis_sizes});
    fd = make_run_directory(path);
    disk = open_disk(duplicate(fd.get()), path);
    if (const auto older = swap_handle(disk->identity(), group.rank(), nullptr)) older->close_quietly();
  });
  // Rank 0 begins the attempt, and the others join it.
  std::unique_ptr<Session> session;
  const auto connect = [&] {
    session = std::make_unique<Session>(std::move(fd), request, std::move(program), options.on_wait);
  };
  group.together([&] {
    if (group.rank() == 0) connect();
  });
  request.join = group.share(session ? session->attempt() : protocol::AttemptKey{});
  group.together([&] {
    if (!session) connect();
  });
  auto client = std::make_shared<Client>(disk, std::move(session), std::move(group), std::move(options));
  swap_handle(disk->identity(), rank, client);
  return client;
}

Client::Client(std::shared_ptr<Disk> disk, std::unique_ptr<Session> session, Group group, Options options)
    : disk_(std::move(disk)),
      session_(std::move(session)),
      warn_(std::move(options.on_warning)),
      on_wait_(std::move(options.on_wait)),
      group_(std::move(group)),
      config_(session_->opened().config),
      mesh_(std::move(options.mesh)),
      may_save_(options.fresh),
      health_(config_.health) {
  group_.timeout_s = config_.timeout_s;
  group_.progress = [this]() -> std::uint64_t { return control_page(*session_->control()).progress; };
  config_.schedule = group_.share(config_.schedule);  // the nodes' files may differ
  if (group_.size() > 1) agreement_.emplace(group_, *session_);
  const auto snapshots = ready_slots(session_->ring().slots);
  if (!snapshots.empty()) sequence_ = snapshots.back().state.sequence;
  may_save_ =
      !group_.any(!may_save_ && group_.rank() == 0 && (!snapshots.empty() || holds_checkpoints(*disk_)));
  const auto& changed = session_->opened().changed_settings;
  if (!changed.empty() && !options.fresh)
    warn_(cat("the settings differ from the run's recorded ones: ", join(changed, "; ")));
}

Client::~Client() {
  // A forked child has neither the session's thread nor its mappings.
  if (process_ != ::getpid()) static_cast<void>(session_.release());  // NOLINT(bugprone-unused-return-value)
}

std::unique_lock<std::recursive_mutex> Client::enter() {
  if (process_ != ::getpid())
    fail(ErrorCode::invalid_argument, "this run was opened by another process. A forked child cannot use it");
  std::unique_lock lock(mutex_);
  if (closed_)
    fail(ErrorCode::invalid_argument, "the run in ", in_quotes(disk_->root()), " is closed. Open it again");
  session_->check();
  return lock;
}

void Client::check_ring_is_free() const {
  const auto slots = session_->ring().slots;
  if (restoring_ || std::any_of(slots.begin(), slots.end(),
                                [](const auto& slot) { return slot->state().phase == Phase::writing; })) {
    fail(ErrorCode::invalid_argument, "a loan, a save or a restore of this run is still under way");
  }
}

bool Client::is_scheduled(std::int64_t step) const {
  return step > 0 &&
         config_.schedule.due(previous_step_ && *previous_step_ <= step ? *previous_step_ : step - 1, step);
}

Client::Prepared Client::prepare(std::int64_t step, const Value& state, const SaveOptions& options,
                                 SlotLoan* loan) {
  if (step < 0) fail(ErrorCode::invalid_argument, "the step is ", step, ", and cannot be negative");
  if (!may_save_) {
    fail(ErrorCode::invalid_argument, "the run in ", in_quotes(disk_->root()),
         " already holds checkpoints. Call `restore` first to resume it, or open it with `fresh` to start "
         "over");
  }
  check_metrics(options.metrics);
  Prepared prepared{flatten(state)};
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
  check_ring_is_free();
  const double settling_at_s = monotonic_seconds();
  settle();
  const double waited_s = monotonic_seconds() - settling_at_s;
  if (extras.mesh) mesh_ = extras.mesh;
  // A final state that repeats the last step keeps that step's metrics, so that it can still rank best.
  const bool repeats = extras.is_final && newest_ && newest_->id.step == step;
  Prepared prepared = prepare(step, state, repeats ? newest_options_ : options, nullptr);
  if (extras.is_final) prepared.cause = Cause::closing;
  const std::uint64_t size =
      prepared.data_bytes + prepared.encoded.size() + (extras.late_metrics ? kLateMetricsBytes : 0);

  return offer(step, prepared, {began_at_s + waited_s, extras.late_metrics},
               [&] { return SlotLoan::acquire(*session_, size, is_regular(prepared.cause)); });
}

Save Client::offer(std::int64_t step, Prepared& prepared, Extras extras,
                   const std::function<std::unique_ptr<SlotLoan>()>& take_slot) {
  skipped_step_ = step;  // until it is captured
  const double waiting_at_s = monotonic_seconds();
  // Ranks must number their snapshots alike, whichever of them skips.
  auto id = agreement_ ? std::optional(next_id(step)) : std::nullopt;
  std::shared_ptr<Ticket> ticket;
  const auto conclude = [&] {
    if (!agreement_) return;
    previous_step_ = step;
    if (!ticket) control_page(*session_->control()).skipped_below_step = step + (step < INT64_MAX ? 1 : 0);
    agreement_->propose(*id, ticket ? ticket->sequence : 0);
  };
  try {
    if (const auto loan = take_slot()) {
      if (!id) id = next_id(step);
      // Waiting for memory or for the disk is no part of what a snapshot usually costs.
      extras.began_at_s += monotonic_seconds() - waiting_at_s;
      ticket = capture(*loan, *id, prepared, extras);
    }
  } catch (const std::exception&) {
    conclude();
    throw;
  }
  conclude();
  if (ticket) {
    session_->wait_connected();  // only then does the snapshot outlive this process
  } else {
    ++control_page(*session_->control()).skips;
  }
  session_->raise_write_failure();
  return {shared_from_this(), ticket};
}

void Client::settle() {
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
  check_ring_is_free();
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
  return offer(step, prepared, {began_at_s}, [&loan] { return std::move(loan); });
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

std::shared_ptr<Ticket> Client::capture(SlotLoan& loan, const CheckpointId& id, Prepared& prepared,
                                        const Extras& extras) {
  const std::int64_t step = id.step;
  auto ticket = std::make_shared<Ticket>(Ticket{sequence_ + 1, id});
  Description& description = prepared.description;
  capture_arrays(description.arrays, prepared.tree.sources, loan.slot(), config_.copy_threads);
  if (extras.late_metrics) {
    description.metrics.merge(extras.late_metrics());
    check_metrics(description.metrics);
    prepared.encoded = encode(description);
    observe(step, description.metrics);
  }
  loan.slot().describe({ticket->id, session_->attempt().nonce, group_.rank(), group_.size(), wall_seconds(),
                        prepared.data_bytes},
                       prepared.encoded);

  const Cause cause = prepared.cause != Cause::none ? prepared.cause : alarm_;
  session_->track(ticket);
  loan.publish({.phase = Phase::ready,
                .owed = cause != Cause::none,
                .cause = cause,
                .sequence = ticket->sequence,
                .tentative = agreement_.has_value()});
  sequence_ = ticket->sequence;
  newest_ = ticket;
  newest_options_ = {description.metrics,
                     description.metadata == "null" ? Value() : from_json(description.metadata)};
  previous_step_ = step;
  skipped_step_.reset();
  alarm_ = Cause::none;
  if (loss_is_finite(description.metrics) && step != troubled_step_)
    untroubled_.emplace_back(ticket->sequence, step);
  if (untroubled_.size() > limits::kSlots) untroubled_.pop_front();

  captured_at_s_ = monotonic_seconds();
  stall_s_ = smoothed(stall_s_, captured_at_s_ - extras.began_at_s);
  const auto control = session_->control();
  ControlPage& page = control_page(*control);
  ++page.captures;
  page.stall_us = static_cast<std::uint64_t>(stall_s_ * 1e6);
  if (page.wants_snapshot.exchange(0) != 0 || cause != Cause::none) session_->notify(protocol::Wake{});
  return ticket;
}

bool Client::owe(std::uint64_t sequence, Cause cause, bool protect) {
  const auto slots = session_->ring().slots;
  return std::any_of(slots.begin(), slots.end(),
                     [&](const auto& slot) { return slot->owe(sequence, cause, protect); });
}

void Client::observe(std::int64_t step, const Metrics& metrics) {
  const auto lock = enter();
  const Cause alarm = health_.observe(step, metrics, monotonic_seconds());
  if (alarm == Cause::none) return;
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

std::optional<CheckpointInfo> Client::known_info(const Ticket& ticket) const {
  const auto committed = session_->committed(ticket);
  // The disk is asked only for what a daemon did not live to tell.
  const auto record =
      committed ? Record::parse(committed->record, "the daemon's answer") : read_record(*disk_, ticket.id);
  if (!record) return std::nullopt;
  Marks marks = read_marks(*disk_, ticket.id);
  marks.regular = marks.regular || (committed && committed->promoted);
  return record->info(disk_->root(), marks);
}

CheckpointInfo Client::wait(const Ticket* ticket, Timeout timeout) {
  if (ticket == nullptr)
    fail(ErrorCode::not_found,
         "this snapshot was skipped, since no slot was free. Save with `persist` to wait for one");
  if (process_ != ::getpid()) enter();
  if (agreement_) {
    const std::lock_guard lock(mutex_);
    if (!closed_) settle();
    if (ticket->missed)
      fail(ErrorCode::not_found, "another rank skipped step ", ticket->id.step,
           ", since it had no free slot. Save with `persist` to wait for one");
  }
  const auto committed = session_->committed(*ticket);
  if (!closed_ && !(committed && committed->promoted)) {
    // Even when the slot has been reused, the answer comes after any news of its commit.
    const bool in_ring = owe(ticket->sequence, Cause::demanded);
    session_->request(protocol::Flush{in_ring ? ticket->sequence : 0},
                      cat("step ", ticket->id.step, " to be written"), seconds_of(timeout));
  }
  if (auto info = known_info(*ticket)) return std::move(*info);
  fail(ErrorCode::not_found, "the snapshot of step ", ticket->id.step,
       " was replaced before it was written. Wait before the next save, or save with `persist`");
}

std::vector<SlotView> Client::restorable() const {
  auto views = ready_slots(session_->ring().slots);
  if (!agreement_ || !agreement_->has_floor()) return views;
  // Every rank has its ring, so what some lack was never captured, and there is no write to wait for.
  std::erase_if(views, [this](const SlotView& view) {
    const auto header = view.slot->header(view.state.sequence);
    return view.state.tentative && header && header->world_size == group_.size();
  });
  return views;
}

std::optional<Restored> Client::restore(const Value* into, const RestoreOptions& options) {
  const auto lock = enter();
  check_ring_is_free();
  settle();
  if (const auto* pick = std::get_if<Pick>(&options.step); pick != nullptr && *pick == Pick::best)
    group_.together([this] { flush({}); });
  restoring_ = true;
  const std::shared_ptr<void> done(nullptr, [this](void*) { restoring_ = false; });
  const auto report = [this](const std::string& pack) {
    try {
      session_->request(protocol::Damaged{{pack}}, "the daemon to note the damage");
    } catch (const Error& error) {
      warn_(cat("cannot note the damage, so new checkpoints may share it: ", error.what()));
    }
  };
  const auto persist = [this](std::uint64_t sequence, bool demand) {
    if (demand) owe(sequence, Cause::requested);
    try {
      session_->request(protocol::Flush{sequence}, "the ranks' last snapshots to be written");
    } catch (const Error& error) {
      if (demand || error.code() != ErrorCode::not_found) throw;
    }
  };
  auto recovered = recover({*disk_,
                            group_,
                            {group_.rank(), group_.size(), true},
                            warn_,
                            on_wait_,
                            restorable(),
                            report,
                            persist,
                            config_.copy_threads},
                           into, options);
  may_save_ = true;
  if (into != nullptr && options.keys.empty()) {
    // The ring is made while the first step runs. If it does not fit, `save` will say so.
    const bool known = recovered && recovered->slot_bytes > 0;
    session_->notify(protocol::Reserve{
        known ? recovered->slot_bytes : estimate_slot_bytes(recovered ? recovered->restored.state : *into)});
  }
  if (!recovered) return std::nullopt;
  restored_ = recovered->id;
  previous_step_ = recovered->id.step;
  went_back_ = last_id_ && recovered->id < *last_id_;
  if (went_back_) {
    health_ = HealthMonitor(config_.health);
    untroubled_.clear();
    alarm_ = Cause::none;
  }
  return std::move(recovered->restored);
}

void Client::flush(Timeout timeout) {
  auto lock = enter();
  settle();
  lock.unlock();  // other threads may go on saving
  const auto snapshots = ready_slots(session_->ring().slots);
  session_->request(protocol::Flush{snapshots.empty() ? 0 : snapshots.back().state.sequence, true},
                    "the writes to end", seconds_of(timeout));
  session_->raise_write_failure();
}

// Returns the sequence number up to which a close waits.
std::uint64_t Client::owe_last(bool alone) {
  try {
    if (!alone || (agreement_ && agreement_->settles_soon())) settle();
  } catch (const Error& error) {
    warn_(cat("closing without the other ranks: ", error.what()));
  }
  if (!agreement_ || !agreement_->proposed_step()) {
    if (newest_) owe(newest_->sequence, Cause::closing);
    return sequence_;
  }
  // The other ranks may never have captured the newest, so only the floor is waited for. Their daemons answer
  // this one's call.
  for (const auto& ticket : {newest_whole_, newest_}) {
    if (ticket) owe(ticket->sequence, Cause::trainer_died);
  }
  return newest_whole_ ? newest_whole_->sequence : 0;
}

void Client::close(const std::optional<CheckpointId>& finished_at, bool alone) {
  if (process_ != ::getpid()) return;
  const std::lock_guard lock(mutex_);
  if (closed_.exchange(true)) return;
  const std::shared_ptr<void> done(nullptr, [this](void*) { session_->shut(); });
  const std::uint64_t last = owe_last(alone);
  if (skipped_step_) {
    warn_(cat("step ", *skipped_step_, " was offered but not captured, so the run ends ",
              newest_ ? cat("at step ", newest_->id.step) : "without it",
              ". Save the last step with `persist`, or use `finish`"));
  }
  std::exception_ptr failure;
  try {
    session_->request(protocol::Flush{last, true}, "the last writes");
    session_->raise_write_failure();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::timeout) throw;
    failure = std::current_exception();
  }
  session_->request(protocol::Close{failure || group_.rank() != 0 ? std::nullopt : finished_at},
                    "the daemon to close the run");
  if (failure) std::rethrow_exception(failure);
}

void Client::close_quietly(bool alone) noexcept {
  try {
    try {
      close(alone);
    } catch (const Error& error) {
      warn_(cat("closing the run failed: ", error.what()));
    }
  } catch (...) {
    return;  // a hook threw, and nobody is left to tell
  }
}

CheckpointInfo Client::finish() {
  const auto lock = enter();
  settle();
  if (skipped_step_) {
    fail(ErrorCode::invalid_argument, "step ", *skipped_step_,
         " was offered but not captured. Pass the final step and state to `finish`");
  }
  Ticket last = newest_ ? Ticket{newest_->sequence, newest_->id} : Ticket{};
  if (!newest_) {
    // A job that resumes at its last step has nothing more to save.
    if (!restored_)
      fail(ErrorCode::invalid_argument, "nothing was saved. Pass the final step and state to `finish`");
    last.id = *restored_;
    for (const auto& [slot, state] : ready_slots(session_->ring().slots)) {
      if (const auto header = slot->header(state.sequence); header && header->id == last.id)
        last.sequence = state.sequence;
    }
  }
  owe(last.sequence, Cause::closing);
  close(last.id, false);
  if (auto info = known_info(last)) return std::move(*info);
  fail(ErrorCode::not_found, "the checkpoint of step ", last.id.step, " has been removed");
}

}  // namespace ckptd
