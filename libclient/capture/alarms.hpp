#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "common/policy/triggers.hpp"

namespace ckptd {

// The health alarm that waits for a snapshot, and the snapshots from before it that are worth protecting.
class Alarms {
 public:
  explicit Alarms(const HealthConfig& config) : config_(config), monitor_(config) {}

  // The alarm that these metrics set off, or Cause::none. It is not raised yet.
  Cause detect(std::int64_t step, const Metrics& metrics, double now_s) {
    return monitor_.observe(step, metrics, now_s);
  }
  // The gravest alarm is the one that waits.
  void raise(Cause alarm);
  // Notes that this step's weights may be ruined. Returns the sequence numbers to protect, oldest first.
  std::vector<std::uint64_t> mark_trouble(std::int64_t step);

  [[nodiscard]] Cause waiting() const { return waiting_; }
  // Returns the one that waited before.
  Cause set_waiting(Cause alarm) { return std::exchange(waiting_, alarm); }

  void on_captured(std::uint64_t sequence, std::int64_t step, const Metrics& metrics);
  // After going back, the metrics seen so far belong to another history.
  void forget_history();

 private:
  struct Recent {
    std::uint64_t sequence;
    std::int64_t step;
  };

  const HealthConfig config_;
  HealthMonitor monitor_;
  Cause waiting_ = Cause::none;
  std::int64_t troubled_step_ = -1;
  std::deque<Recent> untroubled_;  // oldest first
};

}  // namespace ckptd
