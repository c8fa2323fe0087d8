#include "daemon/core/run/run.hpp"

#include <algorithm>

#include "common/os/system.hpp"
#include "daemon/core/base/commit_event.hpp"
#include "daemon/core/base/log.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kMostQueuedRequests = 64;
constexpr double kAssumedBytesPerSecond = 500e6;  // until a write has been measured

}  // namespace

std::uint32_t Opening::read_remote(std::uint32_t unwritten_attempt) {
  if (newest_remote_attempt) return *newest_remote_attempt;
  remote::Context context(disk, directory_fd->get(), config.remote, request.run_id, request.umask, *monitor);
  const auto found = remote::survey(context, {.adopt = true, .unwritten_attempt = unwritten_attempt});
  return newest_remote_attempt.emplace(found.newest_attempt);
}

struct Run::Claim {
  std::optional<protocol::Retry> retry;
  protocol::AttemptKey attempt;
  std::vector<std::string> changed_settings;
  std::vector<SlotView> stale;
  std::optional<SnapshotHeader> durable;
  Exposure exposure;
};

Run::Run(const Services& services, DiskShare& share, std::uint64_t ring_key, DirectoryId directory)
    : ring(services, ring_key,
           [this](const std::string& error) {
             keep_ring();
             announce_ring(error);
           }),
      persister(services, share, ring,
                [this](protocol::Body event) {
                  if (std::holds_alternative<protocol::Committed>(event)) mirror.wake();
                  tell(std::move(event));
                }),
      mirror(services, persister),
      services_(services),
      directory_(directory),
      calls_(services, ring),
      scrubber_(services),
      strand_(services) {
  kept_.note = {.key = ring_key, .device = directory.device, .inode = directory.inode};
  persister.on_commit = [this](const CheckpointId& id) {
    services_.on_commit(
        {kept_.directory, request().path, id_, id, request().umask, persister.target.config.hooks});
  };
}

void Run::tell(protocol::Body event) {
  if (is_open()) owner_->send({0, std::move(event)});
}

void Run::announce_ring(const std::string& error) {
  if (is_open())
    owner_->send({0, protocol::Ring{ring.granted_slots(), ring.slot_bytes(), error}, ring.descriptors()});
}

void Run::push(Work work, Completion completion) {
  if (strand_.size() >= kMostQueuedRequests)
    fail(ErrorCode::busy, "too many requests wait for this run's disk");
  strand_.push(std::move(work), std::move(completion));
}

void Run::attach(Opening opening, const Reply& reply) {
  const bool same_trainer = opening.request.resume && opening.request.process.fields() == trainer_.fields();
  // A process that opens the run anew has closed the handle for which a recovered run waits.
  const bool reopens = owner_ == absent_.lock() && opening.request.process.fields() == trainer_.fields();
  if (owner_ && !same_trainer && !reopens && !owner_->is_gone())
    refuse_held_run(opening.request.path, trainer_);
  if (owner_ && !same_trainer) detach(true);

  auto shared = std::make_shared<Opening>(std::move(opening));
  auto tenure = std::make_shared<RunLease>(shared->disk, shared->request, shared->config.retention);
  auto claim = std::make_shared<Claim>();
  const auto ending = crashed_ ? Attempt::State::crashed : Attempt::State::closed;
  const auto work = [shared, tenure, claim, previous = tenure_, ending, snapshots = ring.snapshots(),
                     wall_s = services_.wall_s] {
    if (previous) tenure->succeed(*previous, ending, wall_s());
    const auto header =
        snapshots.empty() ? std::nullopt : snapshots.back().slot->header(snapshots.back().state.sequence);
    const std::uint32_t unwritten = header && !snapshots.back().state.durable ? header->id.attempt : 0;
    std::function<std::uint32_t()> read_remote;
    if (shared->monitor) read_remote = [&shared, unwritten] { return shared->read_remote(unwritten); };
    claim->retry = tenure->claim(wall_s(), read_remote);
    if (claim->retry) return;
    claim->attempt = tenure->attempt();
    claim->changed_settings = tenure->changed_settings();
    if (shared->request.rank == 0) claim->exposure = read_exposure(*shared->disk, claim->attempt.number);
    if (const auto record = newest_record(*shared->disk))
      claim->durable = {.id = record->id, .time = record->time};
    // If the user has taken the newest snapshot out of the history, none of the ring may come back.
    if (header && !tenure->recognises(*header, snapshots.back().state.durable)) claim->stale = snapshots;
  };
  push(work, [this, shared, claim, reply](const std::exception_ptr& error) {
    try {
      if (error) std::rethrow_exception(error);
      on_claimed(*shared, *claim, reply);
    } catch (const std::exception&) {
      reply(protocol::failure_from(std::current_exception()));
    }
    if (owner_ == reply.peer && !is_open()) owner_.reset();
  });
  owner_ = reply.peer;
  trainer_ = shared->request.process;
  control_.reset();
  tenure_ = std::move(tenure);
  lease_state_ = Attempt::State::live;
  lease_is_stale_ = world_size_ > 1;
  renewed_at_s_ = detached_at_s_ = services_.now_s();
  crashed_ = false;
}

void Run::aim(const Opening& opening, std::uint32_t deleter, std::uint32_t first_attempt) {
  const protocol::Open& request = opening.request;
  id_ = request.run_id.empty() ? opening.file.id : request.run_id;
  world_size_ = request.world_size;
  persister.target = {opening.disk,
                      std::make_shared<Archive>(opening.disk, true),
                      opening.config,
                      deleter,
                      cat("run ", in_quotes(id_), world_size_ > 1 ? cat(" (rank ", request.rank, ")") : ""),
                      request.rank,
                      first_attempt};
  kept_.note.request = request;
  kept_.note.request.settings = "null";  // large, and of use to `begin` alone
  kept_.directory = opening.directory_fd;
  kept_.pidfd = opening.pidfd;
  mirror.aim(opening.directory_fd, request.run_id);
}

// A trainer that has saved under the last daemon does not say so again.
void Run::resume_mirror() {
  const auto newest = ring.newest();
  const auto header = newest ? newest->slot->header(newest->state.sequence) : std::nullopt;
  if (header && header->nonce == attempt_.nonce) mirror.begin(attempt_);
}

void Run::on_claimed(Opening& opening, const Claim& claim, const Reply& reply) {
  if (claim.retry) return reply(*claim.retry);
  // Until it begins to save, a new attempt's retention does not apply: it may have opened the run only to
  // read.
  const bool resumes = opening.request.resume.has_value();
  attempt_ = claim.attempt;
  aim(opening, attempt_.number - (resumes ? 0 : 1),
      resumes ? persister.target.first_attempt : attempt_.number);
  if (claim.durable) persister.durable = claim.durable;
  for (const SlotView& view : claim.stale) Ring::forget(view);
  ring.adopt(std::move(opening.slots));
  if (!resumes) ring.abandon_captures();
  resume_mirror();
  if (owner_ !=
      reply.peer) {  // it died while it waited, and may have handed back the only copy of a snapshot
    persist_newest(Cause::trainer_died);
    return keep_ring();
  }
  keep_ring();
  if (ring.granted_slots() > opening.config.slots) ring.grant(opening.config.slots, ring.slot_bytes());
  exposure_ = claim.exposure;
  attached_at_s_ = timer_start_s_ = services_.now_s();
  timer_sequence_ = 0;

  auto control = SharedMemory::create("ckptd-control", kBlockBytes);
  control.commit_pages(0, kBlockBytes);
  std::vector<Fd> fds = ring.descriptors();
  fds.insert(fds.begin(), duplicate(control.fd()));
  control_.emplace(std::move(control));
  reply(protocol::Opened{attempt_, opening.config.client, claim.changed_settings, mirror.is_on()},
        std::move(fds));
  announce_ring();
  log::info(label(), ": attempt ", attempt_.number,
            opening.request.resume ? " handed back by " : " opened by ", trainer_.describe());
}

std::uint64_t Run::persist_newest(Cause cause) {
  // The trainer may publish between the look and the claim. With several ranks, the others hear only of what
  // is owed by then.
  std::uint64_t newest = 0;
  for (int tries = 0; tries < 100; ++tries) {
    const auto snapshots = ring.essential();
    if (snapshots.empty() || snapshots.back().state.sequence == newest) break;
    for (const auto& [slot, state] : snapshots) {
      if (slot->owe(state.sequence, cause)) newest = state.sequence;
    }
    if (newest != 0 && world_size_ == 1) break;
  }
  if (cause == Cause::daemon_stopping) persister.joint.leaving_up_to = newest;
  return newest;
}

void Run::detach(bool crashed) {
  if (is_open()) log::info(label(), crashed ? ": the trainer is gone" : ": closed");
  owner_.reset();
  control_.reset();
  crashed_ = crashed;
  detached_at_s_ = services_.now_s();
  ring.abandon_captures();
  mirror.cancel_fetch();
  persist_newest(Cause::trainer_died);
  // A crashed job will be back for its warm slots.
  if (!crashed) ring.shrink(true);
  keep_ring();
  renew_lease();
}

void Run::begin(const protocol::Begin& request, const Reply& reply) {
  auto attempt = std::make_shared<protocol::AttemptKey>(attempt_);
  push(
      [tenure = tenure_, request, attempt, wall_s = services_.wall_s] {
        tenure->begin(request, wall_s());
        *attempt = tenure->attempt();
      },
      [this, attempt, reply](const std::exception_ptr& error) {
        if (error) return reply.done_or(error);
        if (owner_ == reply.peer && attempt_ != *attempt) {
          attempt_ = *attempt;
          lease_is_stale_ = true;
          if (is_open()) control_page(*control_).skipped_below_step = 0;
        }
        persister.target.attempt = std::max(persister.target.attempt, attempt->number);
        mirror.begin(*attempt);
        keep_ring();
        reply(protocol::Begun{*attempt});
      });
}

void Run::upload(const protocol::Upload& request, const Reply& reply) {
  push(
      [tenure = tenure_, request] {
        if (request.finished_at) tenure->finish(*request.finished_at);
      },
      [this, request, reply, attempt = attempt_](const std::exception_ptr& error) {
        if (error) return reply.done_or(error);
        if (request.finished_at) mirror.begin(attempt);  // it may have saved nothing
        mirror.when_uploaded(
            [reply](const auto& failure) { failure ? reply(*failure) : reply(protocol::Done{}); });
      });
}

void Run::close(const protocol::Close& request, const Reply& reply) {
  auto failure = std::make_shared<std::exception_ptr>();
  if (request.finished_at) {
    push([tenure = tenure_, last = *request.finished_at] { tenure->finish(last); },
         [failure](const std::exception_ptr& error) { *failure = error; });
  }
  detach(request.failed);
  // The answer follows the lease's release, so that the next job can open the run at once, anywhere.
  strand_.push([] {}, [reply, failure](const std::exception_ptr&) { reply.done_or(*failure); });
}

void Run::record_damage(const protocol::Damaged& request, const Reply& reply) {
  push(
      [disk = persister.target.disk, request] {
        for (const std::string& pack : request.packs) mark_damaged(*disk, pack);
      },
      [reply](const std::exception_ptr& error) { reply.done_or(error); });
}

void Run::renew_lease() {
  if (!tenure_) return;
  auto state = crashed_ ? Attempt::State::crashed : Attempt::State::closed;
  // A failing disk must not keep the next job out, unless other ranks still count on this one.
  const auto debts = persister.joint_attempts();
  if ((persister.owes() && !persister.failure()) || persister.is_writing() || !debts.empty())
    state = Attempt::State::draining;
  if (owner_) state = Attempt::State::live;
  const double now_s = services_.now_s();
  // The other ranks take a silent node for lost, and their calls time out unless they see its progress.
  const double period_s = debts.empty()
                              ? kLeaseRenewal_s
                              : std::min(kBusyLeaseRenewal_s, persister.target.config.client.timeout_s / 4);
  const bool repaid = std::any_of(lease_debts_.begin(), lease_debts_.end(), [&](auto attempt) {
    return attempt != attempt_.number && !debts.contains(attempt);
  });
  const bool due = now_s - renewed_at_s_ >= period_s || repaid || lease_is_stale_;
  if (state == lease_state_ && (!due || strand_.size() > 0)) return;
  lease_state_ = state;
  lease_debts_ = debts;
  lease_is_stale_ = false;
  renewed_at_s_ = now_s;
  strand_.push([tenure = tenure_, state, debts, progress = progress_,
                wall_s = services_.wall_s] { tenure->renew(state, debts, progress, wall_s()); },
               [this, owner = owner_](const std::exception_ptr& error) {
                 if (!error) return;
                 const protocol::Failure failure = protocol::failure_from(error);
                 log::warning(label(), ": cannot renew the lease: ", failure.message);
                 if (failure.code == ErrorCode::busy && owner == owner_) tell(failure);
               });
  if (state >= Attempt::State::closed) tenure_.reset();
}

bool Run::is_past(const CheckpointId& id) const {
  if (!is_open() || id.attempt != attempt_.number) return true;
  const auto newest = ring.newest();
  const auto header = newest ? newest->slot->header(newest->state.sequence) : std::nullopt;
  return (header && header->id > id) ||
         (id.repeat == 0 && id.step < control_page(*control_).skipped_below_step);
}

void Run::listen_for_calls() {
  auto attempts = persister.joint_attempts();
  if (is_open() && world_size_ > 1) attempts.insert(attempt_.number);
  // While a trainer connects, it is not known what that holds or will capture.
  calls_.poll(persister.target.disk, persister.target.rank, attempts,
              [this](const CheckpointId& id) { return is_owned() == is_open() && is_past(id); });
}

std::optional<double> Run::interval_s() const {
  if (persister.target.rank != 0) return std::nullopt;
  Observations seen{1e-6 * static_cast<double>(control_page(*control_).stall_us), persister.write_s(),
                    exposure_};
  if (seen.write_s == 0) seen.write_s = static_cast<double>(ring.slot_bytes()) / kAssumedBytesPerSecond;
  seen.exposure.seconds += services_.now_s() - attached_at_s_;
  return persist_interval_s(persister.target.config.interval, seen);
}

// Owing the floor too would leave the trainer no free slot during the write. So with several ranks that is
// for when the last try came to nothing, because some rank had skipped the newest.
void Run::persist_on_time(const SlotView& newest) {
  const auto durable = persister.durable ? persister.durable->id : CheckpointId{};
  const bool failed_before = std::exchange(durable_at_last_timer_, durable) == durable;
  if (failed_before || !newest.slot->owe(newest.state.sequence, Cause::timed)) persist_newest(Cause::timed);
}

void Run::check_timer() {
  const auto interval = interval_s();
  if (!interval) return;
  const double now_s = services_.now_s();
  const auto snapshots = ring.snapshots();
  // Any snapshot that goes to disk restarts the timer, from about when it was captured.
  for (const auto& [slot, state] : snapshots) {
    if (!(state.owed || state.durable) || state.sequence <= timer_sequence_) continue;
    timer_sequence_ = state.sequence;
    const auto header = slot->header(state.sequence);
    const double age_s = header ? services_.wall_s() - header->time : 0;
    timer_start_s_ = std::max(timer_start_s_, now_s - (age_s > 0 ? std::min(age_s, *interval / 2) : 0));
  }
  const bool due = now_s - timer_start_s_ >= *interval && !persister.owes();
  const bool fresh = !snapshots.empty() && snapshots.back().state.sequence > timer_sequence_;
  if (due && fresh) persist_on_time(snapshots.back());
  control_page(*control_).wants_snapshot = due && !fresh ? 1 : 0;
}

void Run::advance(bool exiting) {
  if (owner_ && owner_ == absent_.lock() && owner_->is_gone()) detach(true);
  if (is_open()) {
    ring.advance();
    check_timer();
  }
  if (!exiting) listen_for_calls();
  if (!exiting && is_open() && !persister.is_writing()) scrubber_.advance(persister.target);
  if (std::exchange(scrub_faults_, scrubber_.faults()) != scrubber_.faults()) mirror.wake();  // to mend them
  persister.joint.live_attempt = is_open() ? attempt_.number : 0;
  persister.joint.look(exiting);
  persister.advance();
  mirror.advance();
  if (kept_.uploads && !mirror.owes() && !exiting && ring.size() == 0)
    keep_ring();  // no daemon need resume it now
  renew_lease();
}

void Run::publish_progress(std::uint64_t others) {
  const std::uint64_t own = ring.progress() + persister.progress() + (persister.next() ? others : 0);
  const std::uint64_t all = own + persister.joint.progress();
  // Only rank 0 passes on the others' progress, or two waiting ranks would keep each other going.
  progress_ = persister.target.rank == 0 ? all : own;
  if (is_open()) control_page(*control_).progress = all + mirror.heartbeat();
}

bool Run::is_working() const {
  return strand_.size() > 0 || ring.is_working() || persister.is_writing() || persister.joint.is_looking() ||
         calls_.is_working() || scrubber_.is_working() || mirror.is_working() ||
         (tenure_ && !owner_ && !persister.owes());
}

Value Run::next_persist() const {
  if (persister.owes()) {
    for (const SlotView& view : ring.snapshots()) {
      if (view.state.owed)
        return Dict{{"why", detail_of(view.state.cause)}, {"in_seconds", 0.0}, {"at_step", {}}};
    }
  }
  if (!is_open()) return {};
  const auto& config = persister.target.config;
  const auto step = config.client.schedule.next_after(control_page(*control_).newest_step_seen);
  const auto interval = interval_s();
  if (!step && !interval) return {};
  std::vector<std::string> why;
  if (step) why.emplace_back("the schedule");
  if (interval) {
    const bool automatic = config.interval.mode == IntervalConfig::Mode::automatic;
    why.push_back(cat(automatic ? "the automatic" : "the fixed", " interval of ", format_seconds(*interval)));
  }
  return Dict{{"why", join(why, " or ")},
              {"in_seconds",
               interval ? Value(std::max(0.0, timer_start_s_ + *interval - services_.now_s())) : Value()},
              {"at_step", step ? Value(*step) : Value()}};
}

Value Run::status() const {
  const auto newest = ring.newest();
  const auto captured = newest ? newest->slot->header(newest->state.sequence) : std::nullopt;
  const auto& durable = persister.durable;
  const bool at_risk = captured && !newest->state.durable;
  const bool counts_from_durable =
      at_risk && durable && durable->id.step >= 0 && durable->id.step <= captured->id.step;
  const double attached_at = services_.wall_s() - (services_.now_s() - attached_at_s_);
  const auto counter = [this](auto member) {
    return is_open() ? Value(std::min<std::uint64_t>(control_page(*control_).*member, INT64_MAX)) : Value();
  };
  return Dict{
      {"id", id_},
      {"path", persister.target.disk->root()},
      {"state", is_owned() ? "running"
                : crashed_ ? "crashed"
                           : "closed"},
      {"trainer_pid", is_owned() ? Value(trainer_.pid) : Value()},
      {"attempt", attempt_.number},
      {"rank", persister.target.rank},
      {"world_size", world_size_},
      {"captured_step", captured ? Value(captured->id.step) : Value()},
      {"durable_step", durable ? Value(durable->id.step) : Value()},
      {"steps_at_risk", at_risk ? captured->id.step - (counts_from_durable ? durable->id.step : 0) : 0},
      {"seconds_at_risk",
       at_risk ? std::max(0.0, captured->time - std::max(attached_at, durable ? durable->time : 0)) : 0.0},
      {"next_persist", next_persist()},
      {"writing", persister.is_writing()},
      {"error", persister.failure() ? Value(persister.failure()->message) : Value()},
      {"captures", counter(&ControlPage::captures)},
      {"skips", counter(&ControlPage::skips)},
      {"stall_seconds",
       is_open() ? Value(1e-6 * static_cast<double>(control_page(*control_).stall_us)) : Value()},
      {"durable_time", durable ? Value(durable->time) : Value()},
      {"writes", persister.totals.writes},
      {"write_failures", persister.totals.failures},
      {"raw_bytes", persister.totals.raw_bytes},
      {"written_bytes", persister.totals.written_bytes},
      {"write_seconds", persister.totals.write_s},
      {"write_rate", persister.totals.last_bytes_per_s},
      {"scrub_faults", scrubber_.faults()},
      {"remote", mirror.status()},
      {"slots", ring.size()},
      {"ring_bytes", ring.resident_bytes()},
      {"io", persister.target.disk->describe_io()},
  };
}

}  // namespace ckptd
