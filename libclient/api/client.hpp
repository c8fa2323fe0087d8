#pragma once

#include <atomic>
#include <memory>

#include "ckptd/checkpointer.hpp"
#include "common/os/mutex.hpp"
#include "libclient/api/closing.hpp"
#include "libclient/capture/saver.hpp"
#include "libclient/restore/restore.hpp"

namespace ckptd {

// An open run, as the C++ API and the Python binding share it. It lets one thread at a time at the parts that
// do the work, and checks that each call may be made now. libclient/api/open.hpp makes one.
class Client : public std::enable_shared_from_this<Client> {
 public:
  // All ranks make it together.
  Client(std::shared_ptr<Disk> disk, std::unique_ptr<Session> session, Group group, JobNodes nodes,
         Options options);
  ~Client();

  Save save(std::int64_t step, const Value& state, const SaveOptions& options, SaveExtras extras);
  [[nodiscard]] bool overlaps() const {
    return session_->opened().config.capture == protocol::CaptureMode::overlap;
  }
  void fence();
  void reserve(const Value& state, std::uint64_t growth_bytes);
  std::unique_ptr<SlotLoan> borrow(std::uint64_t size_bytes, bool wait);
  Save publish(std::unique_ptr<SlotLoan> loan, std::int64_t step, const Value& state,
               const SaveOptions& options);
  CheckpointInfo wait(const Ticket* ticket, Timeout timeout);

  // With `into`, the restored state may hold kSkipped nodes. On a new run, the ring is made for an `into`
  // that will grow by `growth_bytes`.
  std::optional<Restored> restore(const Value* into, const RestoreOptions& options,
                                  std::uint64_t growth_bytes = 0);

  // Like `restore`, but it chooses the state itself, and training goes on from there.
  Restored rollback(const Value* into, RestoreOptions options);
  std::map<std::string, double> stats();

  // See Saver.
  void observe(std::int64_t step, const Metrics& metrics);
  bool should_checkpoint(std::int64_t step, const Metrics& metrics);

  // With what only the remote has.
  [[nodiscard]] std::vector<CheckpointInfo> history() const;
  [[nodiscard]] std::optional<CheckpointInfo> latest() const;
  // The snapshots in this rank's ring that all ranks captured, and before the first save those that are whole
  // in the nodes' memory. Each has only its step, attempt, time and metadata, and the path that it has once
  // it is durable, by which `restore` tells it from others.
  std::vector<CheckpointInfo> captured();

  void flush(Timeout timeout);
  // For a trainer that does its own retention, on rank 0. The daemon removes these checkpoints unless they
  // are pinned, and `flush` waits for that.
  void remove(const std::vector<CheckpointId>& ids);
  void close(Closing how = Closing::together) { close(how, std::nullopt); }
  // The same, but errors become warnings.
  void close_quietly(Closing how = Closing::together) noexcept;
  [[nodiscard]] bool is_closed() const { return stage_ == Stage::closed; }
  // Makes the newest snapshot durable, marks the run finished and closes it.
  CheckpointInfo finish();

  [[nodiscard]] bool has_own_disks() const { return peers_->own_disks(); }
  [[nodiscard]] Disk& disk() const { return *disk_; }
  // Completes any pending snapshot first, so that every rank starts its reductions in the same order.
  const Group& group();
  [[nodiscard]] std::optional<DeviceMesh> mesh();

 private:
  // `open` and `restoring` lead to each other, and both to `closed`.
  enum class Stage : std::uint8_t { open, restoring, closed };

  [[nodiscard]] bool is_forked() const { return process_ != ::getpid(); }
  void check_is_own() const;
  // It checks that first, since in a forked child a thread that is gone may hold the mutex.
  RecursiveMutex& own_mutex() CKPTD_THREAD_SAFETY(lock_returned(mutex_));
  void check_is_open() const;
  void check_may_save(std::int64_t step) const CKPTD_REQUIRES(mutex_);
  // Waits until the last save is over on all ranks. Throws when something else is using the ring.
  void claim_ring() CKPTD_REQUIRES(mutex_);
  [[nodiscard]] bool saves_end_on_return() const;
  [[nodiscard]] RestoreContext restore_context() const CKPTD_REQUIRES(mutex_);
  std::optional<Recovered> recover_into(const RestoreContext& context, const Value* into,
                                        const RestoreOptions& options) CKPTD_REQUIRES(mutex_);
  [[nodiscard]] Ticket last_snapshot() const CKPTD_REQUIRES(mutex_);
  [[nodiscard]] std::optional<CheckpointInfo> info_of_durable(const Ticket& ticket) const;
  void close(Closing how, const std::optional<CheckpointId>& finished_at);

  const pid_t process_ = ::getpid();
  const std::shared_ptr<Disk> disk_;
  std::unique_ptr<Session> session_;
  Group group_;
  const Warn warn_;
  const std::function<void()> on_wait_;
  bool has_remote_ = false;  // these three are set once, by the constructor
  std::unique_ptr<Peers> peers_;
  std::unique_ptr<Recorder> recorder_;

  // Recursive, since a signal handler that runs during a wait may save or close.
  RecursiveMutex mutex_;
  std::atomic<Stage> stage_ = Stage::open;  // changed under the mutex
  bool must_restore_first_ CKPTD_GUARDED_BY(mutex_) = false;
  std::unique_ptr<AlarmReporter> reporter_ CKPTD_GUARDED_BY(mutex_);
  std::unique_ptr<Saver> saver_ CKPTD_GUARDED_BY(mutex_);
};

}  // namespace ckptd
