#include "libclient/api/client.hpp"

#include <algorithm>

#include "common/os/assert.hpp"
#include "common/os/scope.hpp"
#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "libclient/api/rollback.hpp"
#include "libclient/ranks/missing_rank.hpp"
#include "libclient/restore/run_history.hpp"
#include "store/format/files.hpp"
#include "store/format/locks.hpp"

namespace ckptd {
namespace {

std::optional<double> seconds_of(Timeout timeout) {
  return timeout ? std::optional(timeout->count()) : std::nullopt;
}

}  // namespace

Client::Client(std::shared_ptr<Disk> disk, std::unique_ptr<Session> session, Group group, JobNodes nodes,
               Options options)
    : disk_(std::move(disk)),
      session_(std::move(session)),
      group_(std::move(group)),
      warn_(std::move(options.on_warning)),
      on_wait_(std::move(options.on_wait)) {
  const protocol::Opened& opened = session_->opened();
  group_.timeout_s = opened.config.timeout_s;
  group_.progress = [this]() -> std::uint64_t { return session_->control()->progress; };
  if (group_.size() > 1) {
    group_.name_missing_rank = session_->explain_stall = [this] {
      return explain_missing_rank(*disk_, *session_, group_.rank(), 1.5 * kLeaseRenewal_s);
    };
  }
  protocol::ClientConfig config = opened.config;
  config.schedule = group_.share(config.schedule);  // the nodes' files may differ
  has_remote_ = group_.share(opened.mirrored);
  peers_ = std::make_unique<Peers>(disk_, *session_, group_, std::move(nodes), has_remote_, on_wait_);
  recorder_ = std::make_unique<Recorder>(*session_);
  reporter_ = std::make_unique<AlarmReporter>(*disk_, *session_, group_, *recorder_, warn_);
  saver_ = std::make_unique<Saver>(*session_, group_, *peers_, *recorder_, *reporter_, std::move(config),
                                   std::move(options.mesh), warn_);
  bool is_occupied = false;
  const auto is_state = [this](const KnownStep& step) {
    return step.missing().empty() || peers_->at_opening().is_loss(step);
  };
  group_.together([&] {
    is_occupied = group_.rank() == 0 && (!session_->snapshots().empty() ||
                                         std::ranges::any_of(peers_->at_opening().steps, is_state) ||
                                         has_any_checkpoint(*disk_, has_remote_ && !options.fresh));
  });
  const auto any = group_.max({is_occupied ? 1 : 0, is_occupied && !options.fresh ? 1 : 0});
  if (any[0] == 0) saver_->expect_baseline(*disk_);
  must_restore_first_ = any[1] != 0;
  if (!opened.changed_settings.empty() && !options.fresh)
    warn_(cat("the settings differ from the run's recorded ones: ", join(opened.changed_settings, "; ")));
}

Client::~Client() {
  if (!is_forked()) return;
  // The child has none of their threads, mappings or devices.
  static_cast<void>(saver_.release());    // NOLINT(bugprone-unused-return-value)
  static_cast<void>(peers_.release());    // NOLINT(bugprone-unused-return-value)
  static_cast<void>(session_.release());  // NOLINT(bugprone-unused-return-value)
}

void Client::check_is_own() const {
  if (is_forked())
    fail(ErrorCode::invalid_argument, "this run was opened by another process. A forked child cannot use it");
}

RecursiveMutex& Client::own_mutex() {
  check_is_own();
  return mutex_;
}

void Client::check_is_open() const {
  if (is_closed())
    fail(ErrorCode::invalid_argument, "the run in ", in_quotes(disk_->root()), " is closed. Open it again");
  session_->check();
}

void Client::check_may_save(std::int64_t step) const {
  if (step < 0) fail(ErrorCode::invalid_argument, "the step is ", step, ", and cannot be negative");
  if (!must_restore_first_) return;
  fail(
      ErrorCode::invalid_argument, "the run in ", in_quotes(disk_->root()),
      " already holds checkpoints. Call `restore` first to resume it, or open it with `fresh` to start over");
}

void Client::claim_ring() {
  check_is_open();
  saver_->complete_pending();
  const auto slots = session_->slots();
  const auto is_lent = [](const auto& slot) { return slot->state().phase == Phase::writing; };
  if (stage_ == Stage::restoring || std::any_of(slots.begin(), slots.end(), is_lent))
    fail(ErrorCode::invalid_argument, "a loan, a save or a restore of this run is still under way");
  saver_->synchronize();
}

Save Client::save(std::int64_t step, const Value& state, const SaveOptions& options, SaveExtras extras) {
  if (extras.began_at_s == 0) extras.began_at_s = monotonic_seconds();
  const Lock lock(own_mutex());
  const Recorder::Stall stall(*recorder_, extras.began_at_s);
  const double claiming_at_s = monotonic_seconds();
  claim_ring();
  extras.began_at_s += monotonic_seconds() - claiming_at_s;  // that wait belongs to the last save
  check_may_save(step);
  auto ticket = saver_->save(step, state, options, std::move(extras));
  return {shared_from_this(), std::move(ticket), saver_->report_alarms()};
}

std::unique_ptr<SlotLoan> Client::borrow(std::uint64_t size_bytes, bool wait) {
  const Lock lock(own_mutex());
  const Recorder::Stall stall(*recorder_, monotonic_seconds());
  claim_ring();
  if (size_bytes > limits::kStateBytes)
    fail(ErrorCode::invalid_argument, "a loan is limited to ", format_bytes(limits::kStateBytes));
  return saver_->borrow(size_bytes, wait);
}

Save Client::publish(std::unique_ptr<SlotLoan> loan, std::int64_t step, const Value& state,
                     const SaveOptions& options) {
  const double began_at_s = monotonic_seconds();
  const Lock lock(own_mutex());
  const Recorder::Stall stall(*recorder_, began_at_s);
  check_is_open();
  check_may_save(step);
  auto ticket = saver_->publish(std::move(loan), step, state, options, began_at_s);
  return {shared_from_this(), std::move(ticket), saver_->report_alarms()};
}

void Client::fence() {
  if (is_forked()) return;
  const Lock lock(mutex_);
  const Recorder::Stall stall(*recorder_, monotonic_seconds());
  saver_->complete_pending();
  saver_->raise_drop();
}

const Group& Client::group() {
  if (is_forked()) return group_;
  const Lock lock(mutex_);
  saver_->complete_pending();
  return group_;
}

std::optional<DeviceMesh> Client::mesh() {
  const Lock lock(own_mutex());
  return saver_->mesh();
}

void Client::reserve(const Value& state, std::uint64_t growth_bytes) {
  const Lock lock(own_mutex());
  check_is_open();
  saver_->reserve(state, growth_bytes, true);
}

void Client::observe(std::int64_t step, const Metrics& metrics) {
  const Lock lock(own_mutex());
  check_is_open();
  saver_->observe(step, metrics);
}

bool Client::should_checkpoint(std::int64_t step, const Metrics& metrics) {
  const Lock lock(own_mutex());
  check_is_open();
  return saver_->should_checkpoint(step, metrics);
}

bool Client::saves_end_on_return() const {
  return session_->opened().config.capture == protocol::CaptureMode::blocking;
}

CheckpointInfo Client::wait(const Ticket* ticket, Timeout timeout) {
  if (ticket == nullptr)
    fail(ErrorCode::not_found,
         "this snapshot was skipped, since the ring had no room for it. Save with `persist` to wait for one");
  check_is_own();
  const Recorder::Stall stall(*recorder_, monotonic_seconds());
  // Otherwise there is nothing to learn, and no need to wait for a save on another thread.
  if (group_.size() > 1 || !saves_end_on_return()) {
    const Lock lock(mutex_);
    if (!is_closed()) saver_->synchronize();
    saver_->raise_drop();
    if (ticket->dropped) fail(ErrorCode::not_found, "the snapshot of step ", ticket->id.step, " was dropped");
    if (ticket->missed)
      fail(ErrorCode::not_found, "another rank skipped step ", ticket->id.step,
           ", since it had no free slot. Save with `persist` to wait for one");
  }
  const auto committed = session_->committed(*ticket);
  if (!is_closed() && !(committed && committed->promoted)) {
    // Even when the slot has been reused, the answer comes after any news of its commit.
    const bool in_ring = session_->owe(ticket->sequence, Cause::demanded);
    session_->request(protocol::Flush{in_ring ? ticket->sequence : 0},
                      cat("step ", ticket->id.step, " to be written"), seconds_of(timeout));
  }
  if (peers_->own_disks() && info_of_commit(*disk_, *session_, *ticket) &&
      !peers_->wait_until_durable(*ticket, seconds_of(timeout)))
    fail(ErrorCode::not_found, "step ", ticket->id.step,
         " is not durable, since not all nodes have written their parts");
  if (auto info = info_of_durable(*ticket)) return std::move(*info);
  if (const auto failure =
          session_->failure_of(ticket->sequence)) {  // the daemon gave it up before this wait
    session_->raise_write_failure();
    throw_error(failure->code, failure->message);
  }
  fail(ErrorCode::not_found, "the snapshot of step ", ticket->id.step,
       " was replaced before it was written. Wait before the next save, or save with `persist`");
}

std::optional<CheckpointInfo> Client::info_of_durable(const Ticket& ticket) const {
  const auto info = peers_->own_disks() ? peers_->info_of(ticket.id) : std::nullopt;
  return info ? info : info_of_commit(*disk_, *session_, ticket);
}

RestoreContext Client::restore_context() const {
  return {.disk = *disk_,
          .group = group_,
          .viewer = {group_.rank(), group_.size(), true},
          .warn = warn_,
          .on_wait = on_wait_,
          .session = session_.get(),
          .ranks_have_floor = saver_->agreement() && saver_->agreement()->has_floor(),
          .has_remote = has_remote_,
          .copy_threads = session_->opened().config.copy_threads,
          .peers = peers_.get(),
          .troubles = &reporter_->log().troubles()};
}

std::optional<Recovered> Client::recover_into(const RestoreContext& context, const Value* into,
                                              const RestoreOptions& options) {
  check_is_open();  // a signal handler may have closed it during the waits before this
  CKPTD_ASSERT(stage_ == Stage::open);
  stage_ = Stage::restoring;
  const AtScopeExit reopen([this] {
    if (stage_ == Stage::restoring) stage_ = Stage::open;
  });
  const double began_at = session_->wall_s();
  auto recovered = recover(context, into, options);
  must_restore_first_ = false;
  if (recovered) recorder_->on_restored(recovered->id, recovered->restored.source, began_at);
  return recovered;
}

std::optional<Restored> Client::restore(const Value* into, const RestoreOptions& options,
                                        std::uint64_t growth_bytes) {
  const Lock lock(own_mutex());
  claim_ring();
  const Pick* const pick = std::get_if<Pick>(&options.step);
  if (pick != nullptr && *pick == Pick::best) group_.together([this] { flush({}); });
  auto recovered = recover_into(restore_context(), into, options);
  if (into != nullptr && options.keys.empty()) {
    // The ring is made while the first step runs. If it does not fit, `save` will say so.
    saver_->reserve(recovered ? recovered->restored.state : *into, recovered ? 0 : growth_bytes, false);
  }
  if (!recovered) return std::nullopt;
  // The ranks may have asked for different keys, and must still go back together.
  const auto any = group_.max({options.keys.empty() && recovered->restored.differences.empty() ? 0 : 1,
                               pick != nullptr && *pick == Pick::newest ? 0 : 1});
  saver_->on_restored({.id = recovered->id,
                       .newest_listed = recovered->newest_listed,
                       .is_whole = any[0] == 0,
                       .named_no_step = any[1] == 0});
  return std::move(recovered->restored);
}

Restored Client::rollback(const Value* into, RestoreOptions options) {
  const Lock lock(own_mutex());
  claim_ring();
  saver_->agree_on_alarms();
  RestoreContext context = restore_context();
  narrow_to_rollback(context, saver_->timeline(), reporter_->log());
  options.step = Pick::healthy;
  auto recovered = recover_into(context, into, options);
  if (!recovered) fail(ErrorCode::not_found, context.none_admitted);
  saver_->on_rolled_back(recovered->id);
  return std::move(recovered->restored);
}

std::map<std::string, double> Client::stats() {
  check_is_own();
  return recorder_->stats();
}

std::vector<CheckpointInfo> Client::history() const {
  return peers_->own_disks() ? peers_->history() : read_history(*disk_, has_remote_);
}

std::vector<CheckpointInfo> Client::captured() {
  const Lock lock(own_mutex());
  check_is_open();
  saver_->synchronize();
  std::vector<CheckpointInfo> infos;
  const auto add = [&](const CheckpointId& id, double time, const std::string& metadata) {
    infos.push_back({.step = id.step,
                     .attempt = id.attempt,
                     .time = time,
                     .path = std::filesystem::path(disk_->root()) / paths::checkpoint(id),
                     .metadata = from_json(metadata)});
  };
  const Inventory& earlier = peers_->at_opening();
  for (const KnownStep& step : saver_->timeline().newest() ? std::span<const KnownStep>() : earlier.steps) {
    if (step.missing().empty() && !step.metadata.empty()) add(step.id, step.time, step.metadata);
  }
  for (const auto& [slot, state] : session_->snapshots()) {
    // The daemon may retire a slot at any time, so what was read counts only if the slot is still there.
    try {
      const Snapshot snapshot = slot->snapshot(session_->ring().segments);
      if (state.tentative || (state.streamed && !state.durable) || !slot->state().holds(state.sequence))
        continue;
      // Other nodes may have lost their parts of an earlier job's.
      const CheckpointId& id = snapshot.header.id;
      const bool is_earlier = id.attempt < session_->opened().attempt.number;
      if (!is_earlier || !peers_->sees_all_nodes() || earlier.find_whole(id) != nullptr)
        add(id, snapshot.header.time, snapshot.description.metadata);
    } catch (const CorruptCheckpoint&) {
      continue;
    }
  }
  return infos;
}

std::optional<CheckpointInfo> Client::latest() const {
  return peers_->own_disks() ? latest_among(*disk_, peers_->history()) : read_latest(*disk_, has_remote_);
}

void Client::flush(Timeout timeout) {
  Lock lock(own_mutex());
  const Recorder::Stall stall(*recorder_, monotonic_seconds());
  check_is_open();
  saver_->complete_pending();
  // One rank may flush alone, while the others have yet to complete that snapshot.
  if (saves_end_on_return() || saver_->synchronizes_soon()) saver_->synchronize();
  saver_->raise_drop();
  lock.unlock();  // other threads may go on saving
  const auto snapshots = session_->snapshots();
  const protocol::Flush request{snapshots.empty() ? 0 : snapshots.back().state.sequence, true};
  session_->request(request, "the writes to end", seconds_of(timeout));
  session_->raise_write_failure();
  peers_->flush(seconds_of(timeout));
  // That has asked for retention.
  if (peers_->own_disks()) session_->request(request, "the writes to end", seconds_of(timeout));
  peers_->report(warn_);
}

void Client::remove(const std::vector<CheckpointId>& ids) {
  check_is_own();
  check_is_open();
  if (peers_->own_disks()) return peers_->remove(ids);
  session_->request(protocol::Remove{ids}, "the daemon to remove checkpoints");
}

void Client::close(Closing how, const std::optional<CheckpointId>& finished_at) {
  if (is_forked()) return;
  const Lock lock(mutex_);
  if (stage_.exchange(Stage::closed) == Stage::closed) return;
  recorder_->refresh();
  reporter_->send_again();
  close_run({*disk_, *session_, group_, *saver_, *peers_, warn_, has_remote_}, how, finished_at);
}

void Client::close_quietly(Closing how) noexcept {
  try {
    try {
      close(how);
    } catch (const Error& error) {
      warn_(cat("closing the run failed: ", error.what()));
    }
  } catch (...) {
    return;  // a hook threw, and nobody is left to tell
  }
}

Ticket Client::last_snapshot() const {
  const Timeline& timeline = saver_->timeline();
  if (const auto step = timeline.uncaptured_step()) {
    fail(ErrorCode::invalid_argument, "step ", *step,
         " was offered but not captured. Pass the final step and state to `finish`");
  }
  if (const auto& newest = timeline.newest()) return {newest->sequence, newest->id};
  // A job that resumes at its last step has nothing more to save.
  auto id = timeline.resumed();
  if (!id && timeline.has_restored_or_saved()) id = find_newest(restore_context());
  if (!id) fail(ErrorCode::invalid_argument, "nothing was saved. Pass the final step and state to `finish`");
  const auto held = session_->find_snapshot(*id);
  return {held ? held->state.sequence : 0, *id};
}

CheckpointInfo Client::finish() {
  const Lock lock(own_mutex());
  check_is_open();
  saver_->synchronize();
  saver_->raise_drop();
  const Ticket last = last_snapshot();
  session_->owe(last.sequence, Cause::closing);
  close(Closing::together, last.id);
  if (auto info = peers_->own_disks() ? peers_->info_of(last.id) : info_of_commit(*disk_, *session_, last))
    return std::move(*info);
  fail(ErrorCode::not_found, "the checkpoint of step ", last.id.step,
       " has been removed, or a lost node never wrote its part. Pass the final step and state to `finish`");
}

}  // namespace ckptd
