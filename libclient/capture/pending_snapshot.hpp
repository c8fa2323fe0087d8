#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "libclient/capture/feeder.hpp"
#include "libclient/capture/state_copy.hpp"

namespace ckptd {

// One snapshot on its way into a slot. For the trainer's thread; it may start one of its own.
class PendingSnapshot {
 public:
  // Each stage leads to the next, and any to `released`.
  enum class Stage : std::uint8_t { copying, copied, published, released };

  // Starts the copy. `late_metrics` gives those that are still on a device, and may be empty.
  PendingSnapshot(Session& session, Room::Taken room, SlotLayout layout, CapturePlan plan,
                  std::shared_ptr<Ticket> ticket, const StateCopy::Options& options,
                  std::function<Metrics()> late_metrics);
  PendingSnapshot(const PendingSnapshot&) = delete;
  PendingSnapshot& operator=(const PendingSnapshot&) = delete;
  ~PendingSnapshot();

  [[nodiscard]] Stage stage() const { return stage_; }
  [[nodiscard]] const std::shared_ptr<Ticket>& ticket() const { return ticket_; }
  [[nodiscard]] const SlotLayout& layout() const { return layout_; }
  [[nodiscard]] const CapturePlan& plan() const { return plan_; }
  // Null for a snapshot that is streamed, and once it is released.
  [[nodiscard]] StateCopy* copy() { return copy_ ? &*copy_ : nullptr; }
  // For one that is streamed, to be run once it is published.
  [[nodiscard]] Feeder* feeder() { return feeder_ ? &*feeder_ : nullptr; }
  [[nodiscard]] std::string pin_refusal() const;

  // Adds the late metrics to the description, once. It runs the host's code.
  void read_late_metrics();
  [[nodiscard]] bool has_late_metrics() const { return static_cast<bool>(late_metrics_); }
  // Fixes the description, which is all that the slot needs besides the copy. It will be published as
  // `state`.
  void describe(const SnapshotHeader& header, const SlotState& state);
  [[nodiscard]] bool is_described() const { return published_state_.has_value(); }

  // Goes on with the copy on a thread, which also publishes the slot if it has been described by now.
  void continue_in_background();
  [[nodiscard]] bool is_in_background() const { return thread_.has_value(); }
  // Either may be called again.
  void finish_copy();
  void publish();
  // Hands the slot back, unless it has been published.
  void release();

 private:
  void copy_the_rest();
  void advance(Stage from, Stage to);

  Session& session_;
  std::unique_ptr<SlotLoan> loan_;
  SlotLayout layout_;
  CapturePlan plan_;
  const std::shared_ptr<Ticket> ticket_;
  const std::function<Metrics()> late_metrics_;
  bool has_read_late_metrics_ = false;
  std::optional<StateCopy> copy_;
  std::optional<Feeder> feeder_;
  SnapshotHeader header_;
  std::optional<SlotState> published_state_;
  std::atomic<Stage> stage_ = Stage::copying;
  std::exception_ptr failure_;  // the thread's, until that is joined
  std::optional<std::thread> thread_;
};

}  // namespace ckptd
