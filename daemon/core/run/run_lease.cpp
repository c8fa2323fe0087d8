#include "daemon/core/run/run_lease.hpp"

#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "store/format/files.hpp"
#include "store/format/shares.hpp"

namespace ckptd {

namespace {

// Empty when it cannot be read.
std::string uuid_of(Disk& disk) {
  try {
    return RunFile::read(disk).value_or(RunFile{}).uuid;
  } catch (const CorruptCheckpoint&) {
    return {};
  }
}

}  // namespace

void refuse_held_run(const std::string& path, const ProcessId& holder) {
  fail(ErrorCode::busy, "the run in ", in_quotes(path), " is held by a live job: ", holder.describe(),
       ". Stop that job or choose another directory. To read beside it, use `load`");
}

void RunLease::succeed(RunLease& previous, Attempt::State ending, double now) {
  earlier_ = std::exchange(previous.earlier_, {});
  auto lease = std::exchange(previous.lease_, std::nullopt);
  const bool resumed = lease && request_.resume && request_.resume->number == lease->attempt().number;
  if (!resumed) retire(std::move(lease), ending, now);
}

void RunLease::retire(std::optional<Lease> lease, Attempt::State ending, double now) {
  if (!lease || disk_->is_deleted()) return;
  const Attempt attempt = lease->attempt();
  try {
    if (attempt.world_size == 1) return lease->renew(ending, now);
    earlier_.emplace(attempt.number, std::move(*lease)).first->second.renew(Attempt::State::draining, now);
  } catch (const SystemError&) {
    return;  // what keeps the last lease from being written must not keep the next job out
  }
}

// No regular renewal runs during a claim, and the other ranks would take a long one for a lost node.
void RunLease::renew_earlier(double now) {
  for (auto& [number, lease] : earlier_) {
    if (now - lease.attempt().renewed >= kBusyLeaseRenewal_s)
      lease.renew(Attempt::State::draining, now, lease.attempt().progress);
  }
}

std::optional<protocol::Retry> RunLease::claim(const Clock& wall_s,
                                               const std::function<std::uint32_t()>& newest_elsewhere) {
  const double now = wall_s();
  uuid_ = uuid_of(*disk_);
  if (request_.resume) {
    // The last daemon may have begun this trainer's next attempt, and died before it could say so.
    protocol::AttemptKey key = *request_.resume;
    if (const auto next = Attempt::read(*disk_, key.number + 1, request_.rank);
        next && !next->ended() && next->trainer.fields() == request_.process.fields()) {
      key = {next->number, next->nonce};
    }
    lease_ = Lease::resume(disk_, key.number, key.nonce, request_.rank, now);
    return std::nullopt;
  }
  if (request_.join) {
    lease_ =
        Lease::join(disk_, new_attempt(*request_.join, std::nullopt, now), [&] { renew_earlier(wall_s()); });
    return std::nullopt;
  }
  const std::uint32_t newest = newest_attempt(*disk_);
  if (request_.place.lead) return lead(*request_.place.lead, newest, now);
  if (auto retry = check_free(newest, now)) return retry;
  const std::uint32_t last = std::max(
      {newest, newest_elsewhere ? newest_elsewhere() : 0, request_.place.after_attempt,
       disk_->exists(paths::kCopies) || request_.place.own_disks ? newest_attempt_of_node(*disk_) : 0});
  if (last == UINT32_MAX)
    fail(ErrorCode::corrupt, "the run in ", in_quotes(disk_->root()), " has no attempt number left");
  const bool overtaken = newest_elsewhere && newest_attempt(*disk_) != newest;
  renew_earlier(wall_s());
  if (overtaken || !start_attempt({last + 1, random_u64()}, std::nullopt, wall_s()))
    return protocol::Retry{"another job is opening it"};
  // The daemons of `newest` look only for the very next number, to see that they are superseded.
  if (last > newest) disk_->make_directory(paths::attempt(newest + 1));
  return std::nullopt;
}

// Begins in this directory the attempt that rank 0 has begun in its own.
std::optional<protocol::Retry> RunLease::lead(const protocol::AttemptKey& key, std::uint32_t newest,
                                              double now) {
  if (const auto begun = Attempt::read(*disk_, key.number); begun && begun->nonce == key.nonce) {
    if (begun->trainer.fields() != request_.process.fields()) {
      fail(ErrorCode::invalid_argument, "storage.shared is false, but another node has opened ",
           in_quotes(disk_->root()), " too. Give each node a directory of its own, or leave that key out");
    }
    lease_ =
        Lease::resume(disk_, key.number, key.nonce, 0, now);  // the last daemon died before it could answer
    return std::nullopt;
  }
  if (auto retry = check_free(newest, now)) return retry;
  if (newest >= key.number)
    fail(ErrorCode::busy, "another job has taken over the run in ", in_quotes(disk_->root()));
  if (!start_attempt(key, std::nullopt, now)) return protocol::Retry{"another job is opening it"};
  if (key.number > newest + 1) disk_->make_directory(paths::attempt(newest + 1));
  return std::nullopt;
}

std::optional<protocol::Retry> RunLease::check_free(std::uint32_t newest, double now) {
  // It is this daemon that still writes for that attempt, and a restore can wait for it.
  if (earlier_.contains(newest)) return std::nullopt;
  const auto obstacle = find_obstacle(*disk_, newest, now, request_.process);
  if (!obstacle) return std::nullopt;
  const auto& [lease, holder, job_is_over] = *obstacle;
  // No other node can reach this disk, so that lease is from before a reboot.
  if (request_.place.own_disks && !lease.trainer.on_this_node() && !disk_->may_be_shared())
    return std::nullopt;
  const protocol::Sighting& seen = request_.seen;
  const bool renewed_since = seen.renewed != 0 && seen.rank == lease.rank && seen.renewed != lease.renewed;
  if (holder == Holder::trainer || (holder == Holder::elsewhere && renewed_since))
    refuse_held_run(disk_->root(), lease.trainer);
  if (job_is_over) announce_successor(*disk_, newest);
  const std::string who = lease.trainer.describe();
  return protocol::Retry{holder == Holder::elsewhere ? cat(who, " holds its lease")
                                                     : cat("another daemon is still writing for ", who),
                         {lease.rank, lease.renewed, lease.progress}};
}

Attempt RunLease::new_attempt(const protocol::AttemptKey& key, const std::optional<CheckpointId>& parent,
                              double now) const {
  return {key.number,
          key.nonce,
          parent,
          request_.process,
          disk_->identity().inode,
          now,
          now,
          Attempt::State::live,
          request_.rank,
          request_.world_size};
}

bool RunLease::start_attempt(const protocol::AttemptKey& key, const std::optional<CheckpointId>& parent,
                             double now) {
  auto next = Lease::begin(disk_, new_attempt(key, parent, now));
  if (!next) return false;
  retire(std::exchange(lease_, std::move(next)), Attempt::State::closed, now);
  return true;
}

void RunLease::begin(const protocol::Begin& request, double now) {
  const std::uint32_t number = attempt().number;
  remake_attempt(*disk_, uuid_, number);
  if (!duties_.leads_job) {
    if (!request.join || request.join->number == number) return;
    retire(std::exchange(lease_, Lease::join(disk_, new_attempt(*request.join, request.parent, now))),
           Attempt::State::closed, now);
    return;
  }
  if (request.after_attempt == number) {
    if (!start_attempt(request.join.value_or(protocol::AttemptKey{number + 1, random_u64()}), request.parent,
                       now)) {
      fail(ErrorCode::busy, "another job has taken over the run in ", in_quotes(disk_->root()));
    }
  } else {
    lease_->set_parent(request.parent);
  }
  update_run_file([&](RunFile& run) {
    if (request.after_attempt == 0) run.troubles.end_before(number);
    if (!request_.run_id.empty()) run.id = request_.run_id;
    if (Value settings = from_json(request_.settings); !settings.is(Value::Kind::none))
      run.settings = std::move(settings);
    run.retention = retention_;
    run.finished_at.reset();
  });
}

void RunLease::renew(Attempt::State state, const std::set<std::uint32_t>& awaited_attempts,
                     std::uint64_t progress, double now) {
  // Leases that end are moved out first, so that their locks are released even if a write below fails.
  const std::optional<Lease> ending =
      state >= Attempt::State::closed ? std::exchange(lease_, std::nullopt) : std::nullopt;
  if (ending) {
    unrecorded_ = ending->attempt();
    unrecorded_->state = state;
    unrecorded_->renewed = now;
  }
  std::vector<Lease> drained;
  for (auto lease = earlier_.begin(); lease != earlier_.end();) {
    const auto current = lease++;
    if (!awaited_attempts.contains(current->first))
      drained.push_back(std::move(earlier_.extract(current).mapped()));
  }
  if (disk_->is_deleted()) return;
  if (lease_ && state == Attempt::State::live) remake_attempt(*disk_, uuid_, lease_->attempt().number);
  for (Lease& lease : drained) lease.renew(Attempt::State::closed, now);
  for (auto& [number, lease] : earlier_) lease.renew(Attempt::State::draining, now, progress);
  if (unrecorded_) record_ending(*disk_, *unrecorded_);
  unrecorded_.reset();
  if (!lease_) return;
  if (state == Attempt::State::live) {
    check_not_taken_over(*disk_, lease_->attempt());
    lease_->keep_locked();
  }
  lease_->renew(state, now, progress);
}

void RunLease::finish(const CheckpointId& last) {
  update_run_file([&last](RunFile& run) { run.finished_at = last; });
}

void RunLease::record(const Troubles& troubles) {
  update_run_file([&troubles](RunFile& run) { run.troubles = troubles; });
}

void RunLease::update_run_file(const std::function<void(RunFile&)>& change) {
  auto run = RunFile::read(*disk_);
  if (!run)
    fail(ErrorCode::not_found, "the run in ", in_quotes(disk_->root()), " was deleted while it was open");
  const std::string before = run->serialize();
  change(*run);
  if (run->serialize() != before) run->write(*disk_);
}

protocol::AttemptKey RunLease::attempt() const {
  if (!lease_) fail(ErrorCode::invalid_argument, "the run is not open");
  return {lease_->attempt().number, lease_->attempt().nonce};
}

std::vector<std::string> RunLease::changed_settings() const {
  const Value settings = from_json(request_.settings);
  const auto run = RunFile::read(*disk_);
  if (!duties_.leads_job || !run || settings.is(Value::Kind::none) || run->settings.is(Value::Kind::none))
    return {};
  constexpr std::size_t kShown = 100;
  auto differences = json_differences(run->settings, settings);
  differences.resize(std::min(differences.size(), kShown));
  for (std::string& line : differences) line = shortened(line, 2 * kKiB);
  return differences;
}

}  // namespace ckptd
