#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "libclient/capture/alarm_news.hpp"

namespace ckptd {

// The health alarm that waits for a snapshot, and the snapshots from before it that are worth protecting.
class Alarms {
 public:
  Alarms(const HealthConfig& config, std::uint32_t rank) : config_(config), rank_(rank), monitor_(config) {}

  // What these metrics show. Nothing is raised yet.
  HealthMonitor::Verdict judge(std::int64_t step, const Metrics& metrics, double now_s) {
    return monitor_.observe(step, metrics, now_s);
  }
  // The gravest alarm is the one that waits.
  void raise(std::int64_t step, const HealthMonitor::Verdict& verdict);
  // All that was raised since the last call.
  AlarmNews take_news();
  // Those of the last alarm that threatened the weights, once.
  std::string take_figures() { return std::exchange(figures_, {}); }
  // Notes that this step's weights may be ruined. Returns the sequence numbers to protect, oldest first.
  std::vector<std::uint64_t> mark_trouble(std::int64_t step);

  [[nodiscard]] Cause waiting() const { return waiting_; }
  // Returns the one that waited before.
  Cause set_waiting(Cause alarm) { return std::exchange(waiting_, alarm); }

  void on_captured(std::uint64_t sequence, std::int64_t step, const Metrics& metrics);
  // After going back, the metrics seen so far belong to another history.
  void forget_history();
  // A rollback to this step keeps those from before the trouble, so that the same trouble is seen again.
  void rearm_at(std::int64_t step);

 private:
  struct Recent {
    std::uint64_t sequence;
    std::int64_t step;
  };

  const HealthConfig config_;
  const std::uint32_t rank_;
  HealthMonitor monitor_;
  AlarmNews news_;
  std::string figures_;
  Cause waiting_ = Cause::none;
  std::int64_t troubled_step_ = -1;
  std::deque<Recent> untroubled_;  // oldest first
};

}  // namespace ckptd
