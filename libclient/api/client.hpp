#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "ckptd/checkpointer.hpp"
#include "common/policy/triggers.hpp"
#include "libclient/capture/flight.hpp"
#include "libclient/ranks/agreement.hpp"
#include "libclient/restore/restore.hpp"
#include "libclient/session/slot_loan.hpp"

namespace ckptd {

// An open run, as the C++ API and the Python binding share it.
class Client : public std::enable_shared_from_this<Client> {
 public:
  // What `finish` and the binding add to a save.
  struct Extras {
    double began_at_s = 0;  // when the stall began, if that was before the call
    // Metrics that are still on a device. It is called after the copy, when they cost no further wait.
    std::function<Metrics()> late_metrics;
    bool is_final = false;
    std::optional<DeviceMesh> mesh;
    // Names a guarded tensor that has changed since the save, or is empty.
    std::function<std::string()> find_change;
  };

  // What a binding knows beyond the public options.
  struct Host {
    std::string daemon_program;           // empty: look for it
    std::optional<double> job_timeout_s;  // of the job's own collectives
  };

  enum class Closing : std::uint8_t {
    together,
    alone,    // as while an exception is handled: the other ranks may never make this call
    abandon,  // alone, and the daemon is left to upload, so that the traceback and the restart need not wait
  };

  static std::shared_ptr<Client> open(const std::filesystem::path& directory, Options options,
                                      Host host = {});
  Client(std::shared_ptr<Disk> disk, std::unique_ptr<Session> session, Group group, Options options);
  ~Client();

  Save save(std::int64_t step, const Value& state, const SaveOptions& options, const Extras& extras);
  [[nodiscard]] bool overlaps() const { return config_.capture == protocol::CaptureMode::overlap; }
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

  // Shows the health monitor a step's metrics, which may be those of an earlier step that arrived late.
  void observe(std::int64_t step, const Metrics& metrics);
  bool should_checkpoint(std::int64_t step, const Metrics& metrics);

  // With what only the remote has.
  [[nodiscard]] std::vector<CheckpointInfo> history() const;
  [[nodiscard]] std::optional<CheckpointInfo> latest() const;

  void flush(Timeout timeout);
  // For a trainer that does its own retention, on rank 0. The daemon removes these checkpoints unless they
  // are pinned, and `flush` waits for that.
  void remove(const std::vector<CheckpointId>& ids);
  void close(Closing how = Closing::together) { close(std::nullopt, how); }
  // The same, but errors become warnings.
  void close_quietly(Closing how = Closing::together) noexcept;
  // Makes the newest snapshot durable, marks the run finished and closes it.
  CheckpointInfo finish();

  [[nodiscard]] Disk& disk() const { return *disk_; }
  // Ends any flight first, so that every rank starts its reductions in the same order.
  const Group& group();
  [[nodiscard]] const std::optional<DeviceMesh>& mesh() const { return mesh_; }

 private:
  std::unique_lock<std::recursive_mutex> enter();
  void claim_ring();
  void note_device(const FlatTree& tree);
  protocol::Reserve reservation_for(const Value& state, std::uint64_t growth_bytes);
  Prepared prepare(std::int64_t step, const Value& state, const SaveOptions& options, SlotLoan* loan);
  // `take_slot` gives null when none is free.
  Save offer(std::int64_t step, Prepared prepared, const SaveOptions& options, Extras extras,
             const std::function<std::unique_ptr<SlotLoan>()>& take_slot);
  void launch(Flight& flight, const SaveOptions& options);
  void seal(Flight& flight);
  // Ends the flight, if there is one. A failure is kept for `raise_drop`. With `alone`, the other ranks are
  // not told.
  void land(bool alone = false);
  void note_captured(Flight& flight);
  void raise_drop();
  void judge(std::int64_t step, const Metrics& metrics);
  void propose(const CheckpointId& id, const Ticket* ticket);
  void settle();
  [[nodiscard]] std::vector<SlotView> restorable() const;
  CheckpointId next_id(std::int64_t step);
  [[nodiscard]] bool is_scheduled(std::int64_t step) const;
  bool owe(std::uint64_t sequence, Cause cause, bool protect = false);
  [[nodiscard]] std::optional<CheckpointInfo> known_info(const Ticket& ticket) const;
  [[nodiscard]] bool remote_holds_checkpoints() const;
  FetchOutcome fetch(const CheckpointId& id);
  void wait_for_upload(const std::optional<CheckpointId>& finished_at);
  [[nodiscard]] std::string name_missing_rank(double silence_s) const;
  std::uint64_t owe_last(bool& alone);
  void wait_for_last_writes(std::uint64_t sequence, bool alone);
  void close(const std::optional<CheckpointId>& finished_at, Closing how);

  const pid_t process_ = ::getpid();
  const std::shared_ptr<Disk> disk_;
  std::unique_ptr<Session> session_;
  const Warn warn_;
  const std::function<void()> on_wait_;
  Group group_;
  protocol::ClientConfig config_;
  bool mirrored_ = false;
  std::optional<Agreement> agreement_;  // with several ranks
  std::optional<DeviceMesh> mesh_;

  // Recursive, since a signal handler that runs during a wait may save or close.
  std::recursive_mutex mutex_;
  std::atomic<bool> closed_ = false;
  bool restoring_ = false;
  bool may_save_;
  bool begun_ = false;
  bool went_back_ = false;
  std::optional<CheckpointId> restored_;
  std::optional<CheckpointId> last_id_;
  std::shared_ptr<Ticket> newest_;
  std::shared_ptr<Ticket> newest_whole_;
  SaveOptions newest_options_;
  std::optional<std::int64_t> skipped_step_;  // since the newest capture
  std::optional<std::int64_t> previous_step_;
  std::uint64_t sequence_ = 0;
  std::unique_ptr<cuda::DeviceBuffers> spare_ = std::make_unique<cuda::DeviceBuffers>();
  bool warned_of_pinning_ = false;
  bool spare_refused_ = false;
  std::shared_ptr<Flight> flight_;
  std::exception_ptr drop_;

  HealthMonitor health_;
  Cause alarm_ = Cause::none;  // waits for the next capture
  std::int64_t troubled_step_ = -1;
  std::deque<std::pair<std::uint64_t, std::int64_t>> untroubled_;  // recent snapshots' sequences and steps
  double stall_s_ = 0;
  double captured_at_s_ = 0;
  std::pair<std::int64_t, double> asked_{-1, 0};  // the last step that `should_checkpoint` saw, and when
};

}  // namespace ckptd
