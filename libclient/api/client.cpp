#include "libclient/api/client.hpp"

#include <algorithm>
#include <new>

#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "libclient/cuda/driver.hpp"
#include "libclient/cuda/release.hpp"
#include "libclient/session/opening.hpp"
#include "store/disk/probe.hpp"
#include "store/format/attempt.hpp"
#include "store/format/history.hpp"

namespace ckptd {
namespace {

// Remembers this process's handle on a directory, and returns the one before it.
std::shared_ptr<Client> swap_handle(const DirectoryId& directory, std::uint32_t rank,
                                    const std::shared_ptr<Client>& client) {
  static std::mutex mutex;
  static auto& handles = *new std::map<std::pair<DirectoryId, std::uint32_t>, std::weak_ptr<Client>>;
  const std::lock_guard lock(mutex);
  std::erase_if(handles, [](const auto& item) { return item.second.expired(); });
  return std::exchange(handles[{directory, rank}], client).lock();
}

std::optional<double> seconds_of(Timeout timeout) {
  return timeout ? std::optional(timeout->count()) : std::nullopt;
}

}  // namespace

std::shared_ptr<Client> Client::open(const std::filesystem::path& directory, Options options, Host host) {
  if (!options.on_warning) options.on_warning = warn_on_stderr;
  const auto [rank, world_size] = place_in_job(options.rank, options.world_size);
  options.on_wait = [hook = std::move(options.on_wait)] {
    if (hook) hook();
    Group::keep_alive();
  };
  Group group(rank, world_size, options.all_reduce_max, options.on_wait, host.job_timeout_s);
  cuda::postpone_releases(false);
  protocol::Open request;
  Fd fd;
  std::shared_ptr<Disk> disk;
  group.together([&] {
    const std::string path = absolute_path(directory);
    request = open_request(path, options);
    if (options.mesh) check_mesh({options.mesh->axis_names, options.mesh->axis_sizes});
    fd = make_run_directory(path);
    if (group.rank() == 0) require_file_system(fd.get(), path, group.size());
    disk = open_disk(duplicate(fd.get()), path);
    if (const auto older = swap_handle(disk->identity(), group.rank(), nullptr)) older->close_quietly();
  });
  // Rank 0 begins the attempt, and the others join it.
  std::unique_ptr<Session> session;
  const auto connect = [&] {
    session =
        std::make_unique<Session>(std::move(fd), request, std::move(host.daemon_program), options.on_wait);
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
  if (group_.size() > 1) {
    group_.name_missing_rank =
        session_->explain_stall = [this] { return name_missing_rank(1.5 * kLeaseRenewal_s); };
  }
  config_.schedule = group_.share(config_.schedule);  // the nodes' files may differ
  mirrored_ = group_.share(session_->opened().mirrored);
  if (group_.size() > 1) agreement_.emplace(group_, *session_);
  const auto snapshots = ready_slots(session_->ring().slots);
  if (!snapshots.empty()) sequence_ = snapshots.back().state.sequence;
  bool is_occupied = false;
  group_.together([&] {
    is_occupied = !may_save_ && group_.rank() == 0 &&
                  (!snapshots.empty() || holds_checkpoints(*disk_) || remote_holds_checkpoints());
  });
  may_save_ = !group_.any(is_occupied);
  const auto& changed = session_->opened().changed_settings;
  if (!changed.empty() && !options.fresh)
    warn_(cat("the settings differ from the run's recorded ones: ", join(changed, "; ")));
}

Client::~Client() {
  // A forked child has none of their threads, mappings or devices.
  if (process_ == ::getpid()) return;
  static_cast<void>(session_.release());  // NOLINT(bugprone-unused-return-value)
  if (flight_) static_cast<void>(new (std::nothrow) auto(flight_));
  static_cast<void>(spare_.release());  // NOLINT(bugprone-unused-return-value)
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

void Client::claim_ring() {
  land();
  const auto slots = session_->ring().slots;
  if (restoring_ || std::any_of(slots.begin(), slots.end(),
                                [](const auto& slot) { return slot->state().phase == Phase::writing; })) {
    fail(ErrorCode::invalid_argument, "a loan, a save or a restore of this run is still under way");
  }
}

void Client::note_device(const FlatTree& tree) {
  const auto found = std::find_if(tree.sources.begin(), tree.sources.end(), [](const Tensor* source) {
    return source->memory == Memory::cuda && source->size_bytes() > 0;
  });
  if (found != tree.sources.end()) session_->use_device(cuda::device_of((*found)->data));
}

protocol::Reserve Client::reservation_for(const Value& state, std::uint64_t growth_bytes) {
  FlatTree tree = flatten(state);
  note_device(tree);
  return session_->reservation(place_arrays(tree, 0) + tree.tree.size() + encode(tree.arrays).size() +
                               std::min(growth_bytes, 2 * limits::kStateBytes));
}

void Client::reserve(const Value& state, std::uint64_t growth_bytes) {
  const auto lock = enter();
  session_->request(reservation_for(state, growth_bytes), "the daemon to reserve memory");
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
  if (agreement_ || config_.capture != protocol::CaptureMode::blocking) {
    const std::lock_guard lock(mutex_);
    if (!closed_) settle();
    raise_drop();
    if (ticket->dropped) fail(ErrorCode::not_found, "the snapshot of step ", ticket->id.step, " was dropped");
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

std::optional<Restored> Client::restore(const Value* into, const RestoreOptions& options,
                                        std::uint64_t growth_bytes) {
  const auto lock = enter();
  claim_ring();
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
  std::function<FetchOutcome(const CheckpointId&)> from_remote;
  if (mirrored_) from_remote = [this](const CheckpointId& id) { return fetch(id); };
  auto recovered = recover({*disk_,
                            group_,
                            {group_.rank(), group_.size(), true},
                            warn_,
                            on_wait_,
                            restorable(),
                            report,
                            persist,
                            config_.copy_threads,
                            from_remote},
                           into, options);
  may_save_ = true;
  if (into != nullptr && options.keys.empty()) {
    // The ring is made while the first step runs. If it does not fit, `save` will say so.
    auto wanted =
        recovered ? reservation_for(recovered->restored.state, 0) : reservation_for(*into, growth_bytes);
    if (recovered && recovered->slot_bytes > 0) wanted.slot_bytes = recovered->slot_bytes;
    session_->notify(wanted);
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
  land();
  // One rank may flush alone, while the others have yet to land that snapshot.
  if (!agreement_ || config_.capture == protocol::CaptureMode::blocking || agreement_->settles_soon())
    settle();
  raise_drop();
  lock.unlock();  // other threads may go on saving
  const auto snapshots = ready_slots(session_->ring().slots);
  session_->request(protocol::Flush{snapshots.empty() ? 0 : snapshots.back().state.sequence, true},
                    "the writes to end", seconds_of(timeout));
  session_->raise_write_failure();
}

void Client::remove(const std::vector<CheckpointId>& ids) {
  enter();
  session_->request(protocol::Remove{ids}, "the daemon to remove checkpoints");
}

std::string Client::name_missing_rank(double silence_s) const {
  try {
    const std::string missing =
        describe_missing_rank(*disk_, session_->attempt().number, group_.rank(), wall_seconds(), silence_s);
    return missing.empty() ? "" : cat("It seems that ", missing, ". Restart the job");
  } catch (const Error&) {
    return "";  // the disk is the likelier cause
  }
}

// Returns the sequence number up to which a close waits. Sets `alone` if the other ranks cannot be reached.
std::uint64_t Client::owe_last(bool& alone) {
  const bool untold = alone && flight_;
  try {
    land(alone);
    if (!alone || (agreement_ && agreement_->settles_soon())) settle();
  } catch (const Error& error) {
    warn_(cat("closing without the other ranks: ", error.what()));
    alone = true;
  }
  if (!agreement_ || (!untold && !agreement_->proposed_step())) {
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

// A rank that leaves alone may be what a restart waits for, so it does not wait for a node that is silent.
void Client::wait_for_last_writes(std::uint64_t sequence, bool alone) {
  session_->request(protocol::Flush{sequence, true, alone && agreement_}, "the last writes");
  session_->raise_write_failure();
  if (!alone || !newest_whole_) return;
  const auto views = ready_slots(session_->ring().slots);
  const auto is_pending = [this](const SlotView& view) {
    return view.state.holds(newest_whole_->sequence) && view.state.owed;
  };
  if (std::none_of(views.begin(), views.end(), is_pending)) return;
  const std::string missing = name_missing_rank(kSilence_s);
  fail(ErrorCode::io, "step ", newest_whole_->id.step,
       " is not durable yet, since other ranks have not delivered their parts. ",
       "The daemon keeps it and goes on waiting", missing.empty() ? "" : ". ", missing);
}

void Client::close(const std::optional<CheckpointId>& finished_at, Closing how) {
  if (process_ != ::getpid()) return;
  const std::lock_guard lock(mutex_);
  if (closed_.exchange(true)) return;
  const std::shared_ptr<void> done(nullptr, [this](void*) {
    flight_.reset();
    session_->shut();
    spare_->clear();
    cuda::wait_for_releases();
  });
  bool alone = how != Closing::together;
  if (alone && agreement_) {  // the GPU may hang in a collective with the rank that is lost
    cuda::postpone_releases(true);
    if (flight_) flight_->give_up_in(2);
  }
  const std::uint64_t last = owe_last(alone);
  if (skipped_step_) {
    warn_(cat("step ", *skipped_step_, " was offered but not captured, so the run ends ",
              newest_ ? cat("at step ", newest_->id.step) : "without it",
              ". Save the last step with `persist`, or use `finish`"));
  }
  std::exception_ptr failure;
  try {
    wait_for_last_writes(last, alone);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::timeout) throw;
    failure = std::current_exception();
  }
  const auto finished = failure || group_.rank() != 0 ? std::nullopt : finished_at;
  try {
    if (mirrored_ && group_.rank() == 0 && !failure && how != Closing::abandon) wait_for_upload(finished);
  } catch (const Error&) {
    failure = std::current_exception();
  }
  session_->request(protocol::Close{finished, alone && agreement_}, "the daemon to close the run");
  if (failure) std::rethrow_exception(failure);
  raise_drop();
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

CheckpointInfo Client::finish() {
  const auto lock = enter();
  settle();
  raise_drop();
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
  close(last.id, Closing::together);
  if (auto info = known_info(last)) return std::move(*info);
  fail(ErrorCode::not_found, "the checkpoint of step ", last.id.step, " has been removed");
}

}  // namespace ckptd
