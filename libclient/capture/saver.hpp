#pragma once

#include <memory>
#include <optional>

#include "libclient/capture/alarm_reporter.hpp"
#include "libclient/capture/alarms.hpp"
#include "libclient/capture/decision.hpp"
#include "libclient/capture/overhead.hpp"
#include "libclient/capture/pending_snapshot.hpp"
#include "libclient/capture/timeline.hpp"
#include "libclient/peers/peers.hpp"
#include "libclient/ranks/agreement.hpp"
#include "libclient/session/warn.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

// What `finish` and a binding add to a save.
struct SaveExtras {
  double began_at_s = 0;  // when the stall began, if that was before the call
  // Metrics that are still on a device. It is called after the copy, when they cost no further wait.
  std::function<Metrics()> late_metrics;
  bool is_final = false;
  std::optional<DeviceMesh> mesh;
  // Names a guarded tensor that has changed since the save, or is empty.
  std::function<std::string()> find_change;
};

// Takes each snapshot from the call to `save` until it is in the ring and the ranks have agreed on it. For
// one thread at a time. The host's signal handlers may call back in wherever it waits or runs the host's
// code.
class Saver {
 public:
  // All ranks make it together.
  Saver(Session& session, const Group& group, Peers& peers, Recorder& recorder, AlarmReporter& reporter,
        protocol::ClientConfig config, std::optional<DeviceMesh> mesh, Warn warn);

  // Both need `synchronize` first, and return null for a snapshot that was skipped.
  std::shared_ptr<Ticket> save(std::int64_t step, const Value& state, const SaveOptions& options,
                               SaveExtras extras);
  std::shared_ptr<Ticket> publish(std::unique_ptr<SlotLoan> loan, std::int64_t step, const Value& state,
                                  const SaveOptions& options, double began_at_s);
  std::unique_ptr<SlotLoan> borrow(std::uint64_t size_bytes, bool wait);
  // Has the ring made in the background.
  void reserve(const Value& state, std::uint64_t growth_bytes, bool wait_for_answer);

  // Shows the health monitor a step's metrics, which may be those of an earlier step that arrived late.
  void observe(std::int64_t step, const Metrics& metrics);
  bool should_checkpoint(std::int64_t step, const Metrics& metrics);
  void on_restored(const Timeline::Reading& reading) { timeline_.on_restored(reading); }
  // For Save::alarms, after each save.
  std::vector<std::string> report_alarms();
  // All ranks call it before a rollback, since the last save may not have told them all that each has seen.
  void agree_on_alarms();
  void on_rolled_back(const CheckpointId& target);
  // For a run that holds nothing yet: the first snapshot becomes its baseline (store/format/baseline.hpp).
  void expect_baseline(Disk& disk) { baseline_disk_ = &disk; }

  // Ends a copy that runs in the background, and proposes its snapshot to the other ranks. If it has to be
  // dropped, `raise_drop` throws the reason, once.
  void complete_pending() {
    complete(true);
    stream();
  }
  void raise_drop();
  // The same, and then waits until the ranks have agreed on the last save.
  void synchronize();
  // Whether that would wait for a moment at most.
  bool synchronizes_soon() { return !agreement_ || agreement_->finishes_soon(); }
  // For a rank that leaves alone: it waits only briefly for its GPU. Returns whether there is a snapshot
  // that the other ranks have not been told of.
  bool complete_pending_alone(bool tell_ranks);
  // Frees the slot and the device memory that it holds.
  void release();

  [[nodiscard]] const Timeline& timeline() const { return timeline_; }
  [[nodiscard]] const std::optional<Agreement>& agreement() const {
    return agreement_;
  }  // with several ranks
  [[nodiscard]] const std::optional<DeviceMesh>& mesh() const { return mesh_; }

 private:
  // The snapshot that is under way, and what this class needs to finish it or to undo it.
  struct Pending {
    PendingSnapshot snapshot;
    Cause cause;
    std::function<std::string()> find_change;
    double stall_s = 0;
    bool wait_is_stall = true;  // a GPU goes on working while the host waits
    bool was_interrupted = false;
    // What describing it took from the timeline and the alarms.
    std::optional<std::int64_t> previous_step;
    Cause alarm = Cause::none;
  };
  struct Offer {
    std::int64_t step;
    SlotLayout layout;
    bool is_demanded;
    bool is_final;
    CapturePlan plan;
    double planning_s = 0;
    SaveDecision decision;
  };

  FlatTree flatten_noting_device(const Value& state);
  Offer make_offer(std::int64_t step, const Value& state, const SaveOptions& options, bool is_final,
                   SlotLoan* loan);
  // With a `loan`, the snapshot goes in that slot.
  std::shared_ptr<Ticket> capture(Offer offer, const SaveOptions& options, SaveExtras extras,
                                  std::unique_ptr<SlotLoan> loan);
  // Plans the offer and decides on it.
  Room::Taken find_room(Offer& offer, const SaveOptions& options, const SaveExtras& extras);
  SaveDecision decide(const Offer& offer);
  std::shared_ptr<Pending> start_copy(Offer offer, const CheckpointId& id, Room::Taken room,
                                      const SaveOptions& options, SaveExtras& extras);
  // The trainer offers this step, or asks about it.
  void arrive_at(std::int64_t step, const Metrics& metrics);
  CheckpointId next_id(std::int64_t step);
  void describe(Pending& pending);
  void complete(bool tell_ranks);
  void stream();
  void on_captured(Pending& pending);
  void on_stalled(double stall_s);
  void raise(std::int64_t step, const HealthMonitor::Verdict& verdict);
  void pass_on(const AlarmNews& news);
  void record_baseline(const Ticket& ticket);
  void on_dropped(Pending& pending);
  void propose(const CheckpointId& id, const Ticket* ticket);
  // This rank's own. With `is_slot_counted`, a slot that is still being written counts against it.
  Admission admission(bool is_slot_counted);
  Agreement::Outlook outlook(bool is_slot_counted);

  Session& session_;
  const Group& group_;
  Peers& peers_;
  Recorder& recorder_;
  AlarmReporter& reporter_;
  const protocol::ClientConfig config_;
  const Warn warn_;
  std::optional<DeviceMesh> mesh_;
  std::optional<Agreement> agreement_;
  Timeline timeline_;
  Alarms alarms_;
  Overhead overhead_;
  WriteAllowance allowance_;
  Room room_;
  std::optional<CapturePlanner> planner_;
  cuda::DeviceBuffers buffers_;
  // With several ranks, the first save sends it later: a rank where that fails must tell the others of its
  // skip.
  std::optional<protocol::Begin> unsent_begin_;
  Disk* baseline_disk_ = nullptr;  // null unless a baseline is still to be written
  bool has_lent_ = false;  // and the slots are still large enough for whole states, which then need no pool
  bool devices_have_room_ = true;
  bool has_warned_of_pinning_ = false;
  std::shared_ptr<Pending> pending_;
  std::shared_ptr<Pending> streaming_;  // published, and not durable yet
  std::exception_ptr drop_;
};

}  // namespace ckptd
