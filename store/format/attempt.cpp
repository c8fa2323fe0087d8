#include "store/format/attempt.hpp"

#include <algorithm>
#include <array>

#include <thread>
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {
namespace {

constexpr std::array<std::string_view, 4> kStates{"live", "draining", "closed", "crashed"};
// How long a node may go on believing that a name it has looked for is missing.
constexpr int kJoinTries = 600;
constexpr auto kJoinPause = std::chrono::milliseconds(100);
constexpr double kLockTimeout_s = 10;
// A daemon that has outlived its trainer is likely to be writing, and its renewals may queue behind that.
constexpr double kEarlyLapseWhileDraining_s = 20;

std::string successor_file(std::uint32_t number) { return paths::attempt(number) + "/successor"; }

double lapse_s(const Attempt& attempt, Lapse lapse) {
  if (lapse == Lapse::usual) return kLeaseLapse_s;
  return attempt.state == Attempt::State::draining ? kEarlyLapseWhileDraining_s : kSilence_s;
}

// Those that can be read, until `visit` returns true.
void visit_leases(Disk& disk, std::uint32_t number, const std::function<bool(const Attempt&)>& visit) {
  for (std::uint32_t rank = 0, world_size = 1; rank < world_size; ++rank) {
    const auto lease = Attempt::read(disk, number, rank);
    if (!lease) continue;
    if (visit(*lease)) return;
    if (rank == 0) world_size = lease->world_size;
  }
}

std::string lease_file(std::uint32_t rank) {
  return rank == 0 ? "/attempt.json" : cat("/rank-", rank, ".json");
}
// Held by the rank's daemon, so that its death shows at once even from another container.
std::string lock_file(std::uint32_t rank) {
  return rank == 0 ? "/daemon.lock" : cat("/rank-", rank, ".lock");
}

std::string serialize(const Attempt& attempt) {
  const ProcessId& trainer = attempt.trainer;
  return seal_json({{"nonce", format_hex(attempt.nonce)},
                    {"parent", optional_id_to_value(attempt.parent)},
                    {"directory_inode", format_hex(attempt.directory_inode)},
                    {"started", attempt.started},
                    {"renewed", attempt.renewed},
                    {"state", kStates.at(static_cast<std::size_t>(attempt.state))},
                    {"world_size", attempt.world_size},
                    {"progress", format_hex(attempt.progress)},
                    {"trainer", Dict{{"host", trainer.host},
                                     {"boot", trainer.boot},
                                     {"pid_namespace", trainer.pid_namespace},
                                     {"pid", trainer.pid},
                                     {"start_ticks", trainer.start_ticks}}}});
}

// Another job can get the same number if the attempt's directory was removed.
bool is_replaced(Disk& disk, const Attempt& attempt) {
  const auto found = Attempt::read(disk, attempt.number);
  return found && found->nonce != attempt.nonce;
}

void write_lease(Disk& disk, const Attempt& attempt) {
  replace_file(disk, paths::attempt(attempt.number) + lease_file(attempt.rank), serialize(attempt));
}

bool daemon_lives(Disk& disk, const Attempt& attempt, bool renewed_lately) {
  try {
    const std::string path = paths::attempt(attempt.number) + lock_file(attempt.rank);
    // A new attempt has its name a moment before its daemon has this lock.
    if (attempt.rank == 0 && disk.exists(paths::kOpenLock) && !disk.try_lock(paths::kOpenLock)) return true;
    const auto lock = disk.try_lock(path);
    return !lock || (!lock->enforced() && renewed_lately);
  } catch (const SystemError&) {
    return renewed_lately;  // without write access to the run, the lock cannot be tested
  }
}

}  // namespace

std::optional<Attempt> Attempt::read(Disk& disk, std::uint32_t number, std::uint32_t rank) {
  const std::string path = paths::attempt(number) + lease_file(rank);
  try {
    const auto text = read_file(disk, path, limits::kRecordBytes);
    if (!text) return std::nullopt;
    Attempt attempt{.number = number, .rank = rank};
    unseal_json(*text, disk.label(path), [&attempt](const Value& json) {
      attempt.nonce = parse_hex(json.at("nonce").as_string());
      attempt.parent = optional_id_from(json.at("parent"));
      attempt.directory_inode = parse_hex(json.at("directory_inode").as_string());
      attempt.started = json.at("started").as_real();
      attempt.renewed = json.at("renewed").as_real();
      const auto* found = std::find(kStates.begin(), kStates.end(), json.at("state").as_string());
      if (found == kStates.end()) fail(ErrorCode::corrupt, "its state is unknown");
      attempt.state = static_cast<State>(found - kStates.begin());
      attempt.world_size = static_cast<std::uint32_t>(natural(json.at("world_size"), limits::kRanks));
      attempt.progress = parse_hex(json.at("progress").as_string());
      const Value& process = json.at("trainer");
      attempt.trainer = {process.at("host").as_string(), process.at("boot").as_string(),
                         natural(process.at("pid_namespace")), process.at("pid").as_int(),
                         natural(process.at("start_ticks"))};
    });
    return attempt;
  } catch (const CorruptCheckpoint&) {
    return std::nullopt;
  }
}

bool knows_snapshot(Disk& disk, const SnapshotHeader& snapshot, bool durable) {
  const auto attempt = Attempt::read(disk, snapshot.id.attempt);
  if (!attempt || attempt->nonce != snapshot.nonce) return false;
  const bool record_lost =
      disk.exists(paths::commit_marker(snapshot.id)) && !disk.exists(paths::tombstone(snapshot.id));
  return !durable || record_lost || disk.exists(paths::record(snapshot.id));
}

bool is_superseded(Disk& disk, std::uint32_t attempt) { return disk.exists(paths::attempt(attempt + 1)); }

void check_not_taken_over(Disk& disk, const Attempt& attempt) {
  const bool replaced = is_replaced(disk, attempt);
  if (!replaced && !is_superseded(disk, attempt.number)) return;
  if (!replaced && attempt.rank != 0) {  // when its job goes back to an earlier step, rank 0 moves on first
    const auto own = Attempt::read(disk, attempt.number);
    const auto next = Attempt::read(disk, attempt.number + 1);
    if (own && next && own->trainer.fields() == next->trainer.fields()) return;
  }
  fail(ErrorCode::busy, "another job has taken over the run in ", in_quotes(disk.root()),
       ". This one can save no more");
}

std::uint32_t newest_attempt(Disk& disk) {
  // Checkpoints count too: a run may have been copied without its attempts.
  const auto checkpoints = list_checkpoints(disk);
  std::uint32_t newest = checkpoints.empty() ? 0 : checkpoints.back().attempt;
  for (const std::string& name : disk.list(paths::kAttempts)) {
    if (const auto id = CheckpointId::parse(name + "-0")) newest = std::max(newest, id->attempt);
  }
  while (is_superseded(disk, newest)) ++newest;
  return newest;
}

Holder holder_of(Disk& disk, const Attempt& attempt, double now, Lapse lapse, const ProcessId& asker) {
  if (attempt.ended()) return Holder::nobody;
  const bool draining = attempt.state == Attempt::State::draining;
  if (!attempt.trainer.on_this_node()) {
    if (now - attempt.renewed >= lapse_s(attempt, lapse)) return Holder::nobody;
    return draining ? Holder::daemon : Holder::elsewhere;
  }
  const auto alive = attempt.trainer.fields() == asker.fields() ? false : attempt.trainer.alive();
  if (daemon_lives(disk, attempt, now - attempt.renewed < lapse_s(attempt, lapse)))
    return draining || alive == false ? Holder::daemon : Holder::trainer;
  // A live trainer whose daemon is restarting still holds its run, but not a copy of the run's directory. Nor
  // does one that has closed the run while the disk could not record that.
  const bool original = attempt.directory_inode == disk.identity().inode;
  const bool holds = alive == true && !draining && original && disk.is_open_in(attempt.trainer.pid);
  return holds ? Holder::trainer : Holder::nobody;
}

bool has_trainer(Disk& disk, double now) {
  bool found = false;
  visit_leases(disk, newest_attempt(disk), [&](const Attempt& lease) {
    const Holder holder = holder_of(disk, lease, now);
    // A rank's daemon keeps the lock while it drains, and on a full disk the lease cannot say so.
    const bool has_closed = holder == Holder::trainer && lease.world_size > 1 &&
                            lease.trainer.alive() == true && !disk.is_open_in(lease.trainer.pid);
    found = holder == Holder::elsewhere || (holder == Holder::trainer && !has_closed);
    return found;
  });
  return found;
}

std::optional<Attempt> live_attempt(Disk& disk, double now) {
  std::optional<Attempt> held;
  visit_leases(disk, newest_attempt(disk), [&](const Attempt& lease) {
    if (holder_of(disk, lease, now) != Holder::nobody) held = lease;
    return held.has_value();
  });
  return held;
}

std::optional<Obstacle> find_obstacle(Disk& disk, std::uint32_t number, double now, const ProcessId& asker) {
  std::vector<Attempt> leases;
  bool is_over = false;
  visit_leases(disk, number, [&](const Attempt& lease) {
    using State = Attempt::State;
    // A rank that closed in good order proves nothing: the others may still be at work. Nor does a missing
    // daemon, when its trainer is in another container, where it cannot be seen.
    const bool is_gone = lease.trainer.fields() == asker.fields() || lease.trainer.alive() == false;
    const bool died_here = lease.state == State::live && is_gone &&
                           holder_of(disk, lease, now, Lapse::usual, asker) == Holder::nobody;
    is_over = is_over || (lease.world_size > 1 &&
                          (lease.state == State::draining || lease.state == State::crashed || died_here));
    leases.push_back(lease);
    return false;
  });
  for (const Attempt& lease : leases) {
    const Holder holder = holder_of(disk, lease, now, is_over ? Lapse::early : Lapse::usual, asker);
    if (holder != Holder::nobody) return Obstacle{lease, holder, is_over};
  }
  return std::nullopt;
}

void announce_successor(Disk& disk, std::uint32_t number) { touch_file(disk, successor_file(number)); }

bool has_successor(Disk& disk, std::uint32_t number) {
  return is_superseded(disk, number) || disk.exists(successor_file(number));
}

std::string describe_missing_rank(Disk& disk, std::uint32_t number, std::uint32_t own_rank, double now,
                                  double silence_s) {
  std::string silent;
  std::string gone;
  visit_leases(disk, number, [&](const Attempt& lease) {
    if (lease.rank == own_rank) return false;
    const std::string who = cat("rank ", lease.rank, " on ", in_quotes(lease.trainer.host));
    if (!lease.ended() && now - lease.renewed >= silence_s) {
      silent = cat("the daemon of ", who, " has been silent for ", format_seconds(now - lease.renewed),
                   ", so its node is probably lost");
    } else if (lease.state != Attempt::State::live && gone.empty()) {
      gone = cat(who, " has left the run");
    }
    return !silent.empty();
  });
  return silent.empty() ? gone : silent;
}

Exposure read_exposure(Disk& disk, std::uint32_t before_attempt) {
  constexpr std::uint32_t kRecent = 64;
  Exposure exposure;
  for (std::uint32_t number = before_attempt - std::min(before_attempt, kRecent); number < before_attempt;
       ++number) {
    const auto attempt = Attempt::read(disk, number);
    if (!attempt) continue;
    exposure.seconds += std::max(0.0, attempt->renewed - attempt->started);
    exposure.losses += attempt->state == Attempt::State::live ? 1 : 0;
  }
  return exposure;
}

std::optional<Lease> Lease::begin(std::shared_ptr<Disk> disk, const Attempt& attempt) {
  // The directory appears whole, so no one ever sees an attempt without its lease. It is locked only
  // afterwards, since some file systems do not rename a directory with an open file in it.
  const std::string path = paths::attempt(attempt.number);
  const std::string staged = temporary_name(path);
  const auto discard = [&] {
    disk->remove(staged + lease_file(0));
    disk->remove(staged + lock_file(0));
    disk->remove_directory(staged);
  };
  disk->make_directory(staged);
  std::unique_ptr<FileLock> lock;
  try {
    replace_file(*disk, staged + lease_file(0), serialize(attempt));
    touch_file(*disk, staged + lock_file(0));  // a full disk must stop it before the attempt appears
    const auto opening = lock_on_this_node(*disk, paths::kOpenLock, kLockTimeout_s);
    if (disk->rename(staged, path)) lock = lock_on_this_node(*disk, path + lock_file(0), kLockTimeout_s);
  } catch (const Error&) {
    discard();
    throw;
  }
  if (!lock) {
    discard();
    return std::nullopt;
  }
  disk->sync_directory(paths::kAttempts);
  return Lease(std::move(disk), attempt, std::move(lock));
}

Lease Lease::join(std::shared_ptr<Disk> disk, const Attempt& attempt, const std::function<void()>& on_wait) {
  auto first = Attempt::read(*disk, attempt.number);
  // This node may have cached that the name is missing, but only if this rank was in the attempt before.
  for (int tries = 0; !first && tries < kJoinTries && Attempt::read(*disk, attempt.number - 1, attempt.rank);
       ++tries) {
    if (on_wait) on_wait();
    std::this_thread::sleep_for(kJoinPause);
    first = Attempt::read(*disk, attempt.number);
  }
  if (!first || first->nonce != attempt.nonce) {
    fail(ErrorCode::not_found, in_quotes(disk->root()),
         " is not the directory that rank 0 has opened. All ranks need the same one, on a file system that "
         "their nodes share. If each node is to keep its parts on a disk of its own, set storage.shared = "
         "false, and give the ranks of a node one directory");
  }
  auto lock =
      lock_on_this_node(*disk, paths::attempt(attempt.number) + lock_file(attempt.rank), kLockTimeout_s);
  Lease lease(std::move(disk), attempt, std::move(lock));
  lease.renew(Attempt::State::live, attempt.renewed);
  return lease;
}

Lease Lease::resume(std::shared_ptr<Disk> disk, std::uint32_t number, std::uint64_t nonce, std::uint32_t rank,
                    double now) {
  const auto attempt = Attempt::read(*disk, number, rank);
  if (!attempt || attempt->nonce != nonce) {
    fail(ErrorCode::not_found, "the run in ", in_quotes(disk->root()),
         " was deleted or replaced while it was open");
  }
  auto lock = lock_on_this_node(*disk, paths::attempt(number) + lock_file(rank), kLockTimeout_s);
  check_not_taken_over(*disk, *attempt);
  Lease lease(std::move(disk), *attempt, std::move(lock));
  try {
    lease.renew(Attempt::State::live, now);
  } catch (const SystemError&) {
    return lease;  // a full disk must not keep the ring from its new daemon
  }
  return lease;
}

void Lease::renew(Attempt::State state, double now, std::uint64_t progress) {
  attempt_.progress = progress;
  attempt_.state = state;
  attempt_.renewed = now;
  write_lease(*disk_, attempt_);
}

void Lease::keep_locked() {
  const std::string path = paths::attempt(attempt_.number) + lock_file(attempt_.rank);
  try {
    if (lock_) lock_->confirm();
  } catch (const Error&) {
    lock_.reset();
  }
  if (!lock_) lock_ = disk_->try_lock(path);
}

void record_ending(Disk& disk, const Attempt& attempt) {
  if (disk.exists(paths::attempt(attempt.number)) && !is_replaced(disk, attempt)) write_lease(disk, attempt);
}

bool remake_attempt(Disk& disk, const std::string& uuid, std::uint32_t number) {
  if (disk.exists(paths::attempt(number))) return false;
  if (const auto run = RunFile::read(disk); !run || run->uuid != uuid) return false;
  disk.make_directory(paths::kAttempts);
  disk.make_directory(paths::attempt(number));
  disk.sync_directory(paths::kAttempts);
  disk.sync_directory(".");
  return true;
}

}  // namespace ckptd
