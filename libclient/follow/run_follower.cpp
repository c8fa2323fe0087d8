#include "libclient/follow/run_follower.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "common/os/scope.hpp"
#include "common/os/system.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/restore/plan.hpp"
#include "libclient/session/opening.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"
#include "store/format/run_path.hpp"

namespace ckptd {
namespace {

constexpr double kDiskPeriod_s = 0.2;
// For a daemon's answer, beyond the wait that it was asked for. The caller's timeout may shorten it.
constexpr double kDaemonPatience_s = 10;
constexpr double kLeastDaemonPatience_s = 3;
// A lease lasts a few times as long as the last read, so that a stopped follower's soon lapses.
constexpr double kShortestFollowerLease_s = 2;
constexpr double kLongestFollowerLease_s = 120;
constexpr int kLossesBeforeDisk = 2;
// A lost read leaves the caller's tensors mixed, so some more are tried even when the time is up.
constexpr int kLossesBeforeTimeout = 8;
constexpr std::size_t kAllParts = SIZE_MAX;

// Only the caller's tensors can show that the other nodes' ranks have nothing to add.
bool is_served_by_some_ranks(const Plan& plan) {
  return plan.differences.empty() && !plan.drops_tensors && !plan.fills.empty() &&
         std::ranges::all_of(plan.new_tensors,
                             [](const Value* node) { return placeholder_of(node->as_tensor()).is_bytes; });
}

// Null if the assembly lacks some ranks' parts, and may need them.
std::unique_ptr<Plan> plan_following(Assembly& assembly, const Value* into, const RestoreOptions& options,
                                     const Viewer& viewer) {
  const auto& parts = assembly.parts();
  const std::uint32_t job_size = parts[0].manifest.header.world_size;
  const bool has_all = parts.size() == job_size;
  const auto is_own = [&viewer](const Part& part) { return part.manifest.header.rank == viewer.rank; };
  if (!has_all && (into == nullptr || (viewer.world_size == job_size && std::ranges::none_of(parts, is_own))))
    return nullptr;
  try {
    auto plan = plan_restore(assembly, into, options, false);
    if (!has_all && !is_served_by_some_ranks(*plan)) return nullptr;
    if (!plan->differences.empty()) throw StateMismatch(std::move(plan->differences));
    for (const Fill& fill : plan->fills) assembly.check(fill.array, box_of(fill.target));
    for (const Value* node : plan->new_tensors)
      assembly.check(placeholder_of(node->as_tensor()).array, box_of(node->as_tensor()));
    return plan;
  } catch (const Error& error) {
    if (has_all || (error.code() != ErrorCode::mismatch && error.code() != ErrorCode::not_found)) throw;
    return nullptr;
  }
}

}  // namespace

RunFollower::RunFollower(const std::filesystem::path& directory, Timeout timeout, Warn warn,
                         std::function<void()> on_wait)
    : path_(absolute_path(directory)),
      timeout_(timeout),
      warn_([this, warn = std::move(warn)](const std::string& message) {
        has_warned_ = true;
        warn(message);
      }),
      on_wait_(on_wait ? std::move(on_wait) : [] {}) {
  if (timeout && !(timeout->count() >= 0))
    fail(ErrorCode::invalid_argument, "the timeout must be 0 seconds or more, not ", timeout->count());
  check_run_path(path_);
}

// A forked child has neither the mappings nor a connection of its own, and must undo neither.
RunFollower::~RunFollower() {
  if (process_ != ::getpid()) std::ignore = feed_.release();
}

RingFeed& RunFollower::feed() {
  if (std::exchange(process_, ::getpid()) != ::getpid()) std::ignore = feed_.release();
  if (!feed_) feed_ = std::make_unique<RingFeed>(warn_, on_wait_);
  return *feed_;
}

std::optional<Restored> RunFollower::try_next(const Value* into, const RestoreOptions& options) {
  const auto [rank, world_size] = place_in_job(options.rank, options.world_size);
  if (!began_at_s_) {
    began_at_s_ = monotonic_seconds();
    losses_ = 0;
  }
  has_warned_ = false;
  bool goes_on = false;
  const AtScopeExit end_wait([&] {
    if (!goes_on) began_at_s_.reset();
  });
  try {
    auto restored = wait_and_read({into, options, {rank, world_size}});
    goes_on = !restored && !is_over();
    if (!restored && !goes_on && process_ == ::getpid()) feed_.reset();
    return restored;
  } catch (const Error& error) {
    if (!is_into_mixed_) throw;
    // StateMismatch promises that nothing was changed.
    fail(error.code() == ErrorCode::mismatch ? ErrorCode::invalid_argument : error.code(), error.what(),
         "\nA read into the state was cut short, so it holds parts of several steps. Do not use it as it is");
  }
}

std::optional<Restored> RunFollower::wait_and_read(const Target& target) {
  while (!has_warned_) {
    on_wait_();
    look_at_run();
    if (is_over()) break;
    const int losses = losses_;
    const auto stored = newest_checkpoint();
    const double wait_s = stored ? 0 : std::clamp(time_left_s(), 0.0, kDiskPeriod_s);
    try {
      // A job that writes all the time has no slot to spare for a lease, but it has fresh checkpoints.
      const auto snapshot = stored && losses_ >= kLossesBeforeDisk ? std::nullopt : wait_for_snapshot(wait_s);
      const AtScopeExit end_lease([&] {
        if (snapshot) feed().end_lease();
      });
      std::optional<Restored> restored;
      if (snapshot && (!stored || snapshot->id() >= stored->record().id)) restored = read(*snapshot, target);
      if (!restored && stored) restored = read(*stored, target);
      if (restored) return restored;
    } catch (const Overtaken&) {
      ++losses_;
    } catch (const SystemError& error) {
      // On a network file system, that is how a file reads once another node has removed it.
      if (error.number() != ESTALE) throw;
      ++losses_;
    }
    // After a checkpoint that was of no use, an older one may be.
    if (losses_ > losses ? losses_ >= kLossesBeforeTimeout : !stored) check_time();
    if (losses_ > losses) break;
  }
  return std::nullopt;
}

void RunFollower::look_at_run() {
  try {
    Fd directory = open_directory(path_);
    if (!disk_ || DirectoryId::of(directory.get()) != disk_->identity()) {
      disk_ = open_disk(duplicate(directory.get()), path_);
      directory_ = std::move(directory);
    }
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found) throw;  // it may come yet, or have been renamed
  }
  const auto file = disk_ ? RunFile::read(*disk_) : std::nullopt;
  finished_at_ = file ? file->finished_at : std::nullopt;
  troubles_ = file ? file->troubles : Troubles{};
  if (!file) return;
  if (const std::string before = std::exchange(uuid_, file->uuid); before.empty() || before == uuid_) return;
  // Another run has taken the directory's name.
  last_ = useless_snapshot_ = std::nullopt;
  useless_checkpoints_.clear();
}

// A finished run's last state need not be its newest, if the job went back before it finished.
bool RunFollower::is_wanted(const CheckpointId& id) const {
  return finished_at_ ? id == *finished_at_ : troubles_.standing_of(id) != Standing::abandoned;
}

std::optional<StoredParts> RunFollower::newest_checkpoint() {
  if (!disk_) return std::nullopt;
  if (const auto last = finished_at_) {
    useless_checkpoints_.clear();
    auto stored = open_checkpoint(*last);
    // One node may see a commit before another does.
    if (stored || (disk_->exists(paths::commit_marker(*last)) && !disk_->exists(paths::tombstone(*last))))
      return stored;
    fail(ErrorCode::not_found, "the run in ", in_quotes(path_), " finished at step ", last->step,
         ", but that checkpoint is no longer there. `ckpt ls` shows what it has");
  }
  std::erase_if(useless_checkpoints_, [this](const auto& entry) { return entry.first <= last_; });
  const auto ids = list_checkpoints_of_node(*disk_);
  for (auto id = ids.rbegin(); id != ids.rend() && *id > last_; ++id) {
    if (auto stored = is_wanted(*id) ? open_checkpoint(*id) : std::nullopt) return stored;
  }
  return std::nullopt;
}

std::optional<StoredParts> RunFollower::open_checkpoint(const CheckpointId& id) {
  const auto useless = useless_checkpoints_.find(id);
  const std::size_t tried_parts = useless == useless_checkpoints_.end() ? 0 : useless->second;
  try {
    auto stored = tried_parts == kAllParts ? std::nullopt : StoredParts::find(*disk_, id);
    return stored && stored->ranks().list().size() > tried_parts ? std::move(stored) : std::nullopt;
  } catch (const CorruptCheckpoint& error) {
    pass_over(id, kAllParts, ErrorCode::corrupt,
              cat("the checkpoint of step ", id.step, " is damaged: ", error.what()));
    return std::nullopt;
  }
}

void RunFollower::pass_over(const CheckpointId& id, std::size_t ranks, ErrorCode code,
                            const std::string& fault) {
  if (id == finished_at_) fail(code, fault);
  useless_checkpoints_[id] = ranks;
  warn_(cat(fault, ". That step is left out"));
}

std::optional<LiveSnapshot> RunFollower::wait_for_snapshot(double wait_s) {
  if (uuid_.empty()) {
    sleep_seconds(wait_s);
    return std::nullopt;
  }
  const double lease_s = std::clamp(4 * last_read_s_, kShortestFollowerLease_s, kLongestFollowerLease_s);
  return feed().newest(directory_.get(),
                       {uuid_, std::max(last_, useless_snapshot_), wait_s, lease_s, losses_ > 0},
                       std::clamp(time_left_s(), kLeastDaemonPatience_s, kDaemonPatience_s));
}

std::optional<Restored> RunFollower::read(const LiveSnapshot& snapshot, const Target& target) {
  const CheckpointId& id = snapshot.id();
  const AtScopeExit measure(
      [this, began_at_s = monotonic_seconds()] { last_read_s_ = monotonic_seconds() - began_at_s; });
  try {
    if (is_wanted(id) && snapshot.belongs_to(*disk_)) {
      Assembly assembly(*disk_, snapshot.parts(LiveSnapshot::Comparing::shards), target.viewer);
      if (auto filled = fill(assembly, target, true)) {
        CheckpointInfo info = snapshot.info(*disk_, assembly.parts(), std::move(filled->nonfinite));
        feed().warm_up();
        last_ = id;
        return Restored{std::move(filled->state), id.step, Source::memory, std::move(info)};
      }
    }
  } catch (const CorruptCheckpoint& error) {
    warn_(cat("cannot take step ", id.step, " from memory: ", error.what()));
  }
  useless_snapshot_ = id;
  return std::nullopt;
}

std::optional<Restored> RunFollower::read(const StoredParts& stored, const Target& target) {
  const Record& record = stored.record();
  const CheckpointId& id = record.id;
  try {
    Assembly assembly = Assembly::open(*disk_, stored, target.viewer, stored.ranks());
    if (auto filled = fill(assembly, target, false)) {
      CheckpointInfo info = record.info(disk_->root(), read_marks(*disk_, id));
      info.healthy = stored.is_healthy();
      last_ = id;
      return Restored{std::move(filled->state), id.step, Source::disk, std::move(info)};
    }
  } catch (const CorruptCheckpoint& error) {
    if (!stored.disk_of(stored.ranks().first())->exists(paths::record(id)))
      throw Overtaken(id);  // by retention
    pass_over(id, kAllParts, ErrorCode::corrupt,
              cat("the checkpoint of step ", id.step, " is damaged: ", error.what()));
    return std::nullopt;
  }
  pass_over(id, stored.ranks().list().size(), ErrorCode::not_found, stored.explain_gap(*disk_));
  return std::nullopt;
}

std::optional<RunFollower::Filled> RunFollower::fill(Assembly& assembly, const Target& target, bool scans) {
  const RestoreOptions& options = target.options;
  const auto plan = plan_following(assembly, target.into, options, target.viewer);
  if (!plan) return std::nullopt;
  if (options.check) options.check(plan->state);
  const std::size_t in_place = plan->fills.size();
  const bool is_in_job = target.viewer.world_size > 1;
  if (options.allocate && (is_in_job || assembly.parts().size() > 1)) use_own_devices(*plan, is_in_job);
  allocate_new_tensors(*plan, options);
  for (Fill& fill : plan->fills) fill.target.writable = true;

  is_into_mixed_ = is_into_mixed_ || in_place > 0;
  Deadline hook({.stall_s = HUGE_VAL, .on_wait = on_wait_});
  auto nonfinite = refiller_.fill(assembly, plan->fills, in_place, scans, [&hook] { hook.check(0, {}); });
  is_into_mixed_ = false;
  return Filled{std::move(plan->state), std::move(nonfinite)};
}

double RunFollower::time_left_s() const {
  return timeout_ ? began_at_s_.value_or(0) + timeout_->count() - monotonic_seconds() : HUGE_VAL;
}

void RunFollower::check_time() const {
  if (!timeout_ || time_left_s() > 0) return;
  std::string why;
  if (!disk_) {
    why = ": there is no such directory";
  } else if (losses_ > 0) {
    why =
        ": the job replaces its states faster than they can be read. Raise ring.slots, or ask for fewer keys";
  } else if (feed_ && !feed_->trouble().empty()) {
    why = ": " + feed_->trouble();
  }
  fail(ErrorCode::timeout, "timed out after ", format_seconds(timeout_->count()), " waiting for ",
       last_ ? cat("a state after step ", last_->step) : "a state", " of the run in ", in_quotes(path_), why);
}

}  // namespace ckptd
