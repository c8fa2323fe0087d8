#include "store/format/locks.hpp"

#include <atomic>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <thread>

#include "common/os/mutex.hpp"
#include "common/os/process.hpp"
#include "common/os/system.hpp"
#include "store/format/files.hpp"
#include "store/format/hash.hpp"

namespace ckptd {
namespace {

// A lock, with its claim: LOCK.claim.MOUNT.HOLDER.SECONDS.
class ClaimedLock final : public FileLock {
 public:
  ClaimedLock(Disk& disk, const std::string& path) : disk_(disk), path_(path), prefix_(path + ".claim.") {}
  ClaimedLock(const ClaimedLock&) = delete;
  ClaimedLock& operator=(const ClaimedLock&) = delete;
  ~ClaimedLock() override {
    Lock lock(mutex_);
    released_ = true;
    lock.unlock();
    wake_.notify_all();
    if (renewer_.joinable()) renewer_.join();
    flock_.reset();  // closing it sends the note to the server, before another node can read it
    lock.lock();
    remove_quietly(claim_);
  }

  bool try_take() {
    renew();
    const Rivals rivals = find_rivals();
    if (rivals.elsewhere) return false;
    flock_ = disk_.try_lock(path_);
    // Where flock works, it tells this mount's live holders from its dead ones at once.
    if (!flock_ || (rivals.on_this_mount && !flock_->enforced())) return false;
    renewer_ = start_thread([this] { keep_renewing(); });
    return true;
  }

  [[nodiscard]] bool enforced() const override { return !claim_is_missing_ || flock_->enforced(); }
  std::uint64_t swap_note(std::uint64_t note) override { return flock_->swap_note(note); }

  void confirm() override {
    flock_->confirm();
    const Lock lock(mutex_);
    if (!has_lapsed()) return;
    fail(ErrorCode::io, "the claim on ", disk_.label(path_),
         " has lapsed, as when this process was frozen, so another node may have changed the run");
  }

 private:
  struct Rivals {
    bool on_this_mount = false;
    bool elsewhere = false;
  };

  // A rival removes a claim that it takes for lapsed, which by its clock may be sooner.
  bool has_lapsed() CKPTD_REQUIRES(mutex_) {
    if (!lapsed_ && !claim_.empty())
      lapsed_ =
          (!claim_is_missing_ && wall_seconds() - renewed_at_s_ > kLeaseLapse_s) || !disk_.exists(claim_);
    return lapsed_;
  }

  void renew() {
    const Lock lock(mutex_);
    const double now_s = std::floor(wall_seconds());
    const std::string next =
        cat(prefix_, format_hex(mount_), '.', format_hex(holder_), '.', static_cast<std::int64_t>(now_s));
    try {
      touch_file(disk_, next);
    } catch (const SystemError& error) {
      // On a full disk it goes on without a claim, since freeing space needs this lock too.
      if (!is_out_of_space(error)) throw;
      claim_is_missing_ = true;
      return;
    }
    try {
      has_lapsed();  // only now, so that there is no moment in which a rival could go unnoticed
    } catch (const SystemError&) {
      lapsed_ = true;
    }
    renewed_at_s_ = now_s;
    if (next != claim_) remove_quietly(std::exchange(claim_, next));
  }

  Rivals find_rivals() {
    Rivals rivals;
    const std::string directory = directory_of(path_);
    for (const std::string& name : disk_.list(directory)) {
      const std::string path = cat(directory, '/', name);
      std::uint64_t mount = 0;
      std::uint64_t holder = 0;
      double renewed = 0;
      if (!path.starts_with(prefix_) ||
          std::sscanf(path.c_str() + prefix_.size(), "%" SCNx64 ".%" SCNx64 ".%lf", &mount, &holder,
                      &renewed) != 3 ||
          holder == holder_)
        continue;
      if (wall_seconds() - renewed > kLeaseLapse_s) {
        remove_quietly(path);
      } else {
        (mount == mount_ ? rivals.on_this_mount : rivals.elsewhere) = true;
      }
    }
    return rivals;
  }

  void keep_renewing() {
    while (!is_released_within(kLeaseRenewal_s)) {
      try {
        renew();
      } catch (const std::exception&) {
        continue;  // the claim outlasts several failed renewals
      }
    }
  }

  bool is_released_within(double seconds) {
    const Lock lock(mutex_);
    return wake_.wait_for(mutex_, std::chrono::duration<double>(seconds), [this] {
      mutex_.assume_held();
      return released_;
    });
  }

  void remove_quietly(const std::string& path) noexcept {
    try {
      if (!path.empty()) disk_.remove(path);
    } catch (const std::exception&) {
      return;  // it lapses
    }
  }

  Disk& disk_;
  const std::string path_;
  const std::string prefix_;
  // Processes that share a kernel and a mount see each other's flock.
  const std::uint64_t mount_ = HashBits()(hash_of(cat(ProcessId::self().boot, ':', disk_.identity().device)));
  const std::uint64_t holder_ = random_u64();
  std::atomic<bool> claim_is_missing_ = false;
  std::unique_ptr<FileLock> flock_;
  Mutex mutex_;
  Condition wake_;
  std::string claim_ CKPTD_GUARDED_BY(mutex_);
  double renewed_at_s_ CKPTD_GUARDED_BY(mutex_) = 0;
  bool lapsed_ CKPTD_GUARDED_BY(mutex_) = false;
  bool released_ CKPTD_GUARDED_BY(mutex_) = false;
  std::thread renewer_;
};

// Stands in for a lock whose file does not exist, so that nobody holds it, and cannot be made.
class AbsentLock final : public FileLock {
 public:
  [[nodiscard]] bool enforced() const override { return false; }
  std::uint64_t swap_note(std::uint64_t /*note*/) override { return 0; }
};

std::unique_ptr<FileLock> keep_trying(Disk& disk, const std::string& path, double timeout_s, double pause_s,
                                      const std::function<void()>& on_wait,
                                      const std::function<std::unique_ptr<FileLock>()>& try_lock) {
  disk.make_directory(directory_of(path));
  const double deadline_s = monotonic_seconds() + timeout_s;
  while (true) {
    if (auto lock = try_lock()) return lock;
    if (monotonic_seconds() >= deadline_s) {
      fail(ErrorCode::busy, "another process has held ", disk.label(path), " for ", format_seconds(timeout_s),
           ". Try again when it has finished writing");
    }
    if (on_wait) on_wait();
    // At random, so that two who keep seeing each other's claims fall out of step.
    sleep_seconds(pause_s * static_cast<double>(1 + random_u64() % 100) / 50);
  }
}

}  // namespace

std::unique_ptr<FileLock> lock_on_all_nodes(Disk& disk, const std::string& path, double timeout_s,
                                            const std::function<void()>& on_wait) {
  try {
    if (!disk.may_be_shared())
      return keep_trying(disk, path, timeout_s, 0.01, on_wait, [&] { return disk.try_lock(path); });
    return keep_trying(disk, path, timeout_s, 0.1, on_wait, [&] {
      auto lock = std::make_unique<ClaimedLock>(disk, path);
      return lock->try_take() ? std::move(lock) : nullptr;
    });
  } catch (const SystemError& error) {
    const bool frees_space = path == paths::kWriteLock || path == paths::kPinLock;
    if (!frees_space || !is_out_of_space(error) || disk.exists(path)) throw;
    return std::make_unique<AbsentLock>();
  }
}

std::unique_ptr<FileLock> lock_on_this_node(Disk& disk, const std::string& path, double timeout_s) {
  return keep_trying(disk, path, timeout_s, 0.01, {}, [&] { return disk.try_lock(path); });
}

}  // namespace ckptd
