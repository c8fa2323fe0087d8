#pragma once

// The part of the policy that depends on one step's number and metrics. The daemon sends its settings, and
// the trainer's side evaluates them, so that a snapshot is claimed before the next step can replace it. All
// of it is a pure function of the settings, the given time and the observations.

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ckptd/info.hpp"
#include "common/os/wire.hpp"
#include "common/state/checkpoint_id.hpp"

namespace ckptd {

struct Stage {
  std::int64_t every = 0;  // 0: no step of this stage is scheduled
  std::int64_t until = INT64_MAX;
  CKPTD_FIELDS(every, until)
};

struct Schedule {
  std::vector<Stage> stages{{1000, INT64_MAX}};  // by rising `until`
  CKPTD_FIELDS(stages)

  // The first scheduled step after `step`.
  [[nodiscard]] std::optional<std::int64_t> next_after(std::int64_t step) const;
  // Whether a scheduled step lies in (previous, step]. A trainer that saves only some steps still meets its
  // schedule.
  [[nodiscard]] bool due(std::int64_t previous, std::int64_t step) const;
};

struct HealthConfig {
  bool enabled = true;
  double cooldown_s = 600;
  double loss_spike = 6;        // standard deviations above the running mean
  double grad_norm_spike = 10;  // times the running mean
  double throughput_drop = 0.5;
  double gpu_utilization_min = 0.5;
  double gpu_utilization_spread = 0.1;
  double memory_usage_max = 0.95;
  double communication_overhead_max = 0.5;
  double bandwidth_utilization_max = 0.95;
  CKPTD_FIELDS(enabled, cooldown_s, loss_spike, grad_norm_spike, throughput_drop, gpu_utilization_min,
               gpu_utilization_spread, memory_usage_max, communication_overhead_max,
               bandwidth_utilization_max)
};

// Whether the snapshots from before this alarm are worth protecting.
constexpr bool threatens_weights(Cause cause) {
  return (cause >= Cause::loss_not_finite && cause <= Cause::gradient_spike) ||
         cause == Cause::replicas_differ;
}

using CauseSet = std::bitset<kCauseCount>;
// Cause::none for an empty set.
Cause gravest_of(const CauseSet& causes);

class HealthMonitor {
 public:
  struct Verdict {
    CauseSet alarms;  // that are not cooling down
    // Why the loss or the gradients are not as they were, whether that raises an alarm or not.
    Cause trouble = Cause::none;
    std::string figures;  // that show it
  };

  explicit HealthMonitor(const HealthConfig& config = {}) : config_(config) {}

  // A step may be shown more than once.
  Verdict observe(std::int64_t step, const Metrics& metrics, double now_s);
  // Whether the last trouble has yet to pass.
  [[nodiscard]] bool is_troubled() const { return is_troubled_; }
  // After a rollback to this step no alarm is cooling down, and the trouble is out of the running means.
  void rearm_at(std::int64_t step);

 private:
  // A running mean and variance that forget the distant past.
  struct Series {
    std::int64_t step = -1;
    int count = 0;
    double mean = 0;
    double variance = 0;
    // Adds the value, and returns the series as it was, if that is long enough to judge the value by.
    std::optional<Series> add(std::int64_t at_step, std::optional<double> value);
  };
  struct Means {
    Series loss, grad_norm;
  };

  [[nodiscard]] bool is_loss_spike(const Series& past, double loss) const;
  [[nodiscard]] bool is_gradient_spike(const Series& past, double norm) const;
  // Judges a step by the means from before the trouble, since the running ones soon get used to it.
  void follow_trouble(std::int64_t step, const Metrics& metrics, const Means& before, Verdict& verdict);

  HealthConfig config_;
  Means means_;
  Series throughput_, step_time_;
  std::array<std::optional<double>, kCauseCount> fired_at_s_{};
  // Of the last trouble.
  bool is_troubled_ = false;
  Means calm_;
  std::int64_t first_troubled_step_ = -1;
  std::int64_t last_troubled_step_ = -1;
};

// Follows a changing measurement; 0 means that there is none yet.
constexpr double smoothed(double before, double now) { return before == 0 ? now : 0.7 * before + 0.3 * now; }

// Whether another snapshot keeps the stalls within `budget`, a share of training time.
constexpr bool fits_overhead(double budget, double stall_s, double since_capture_s) {
  return budget > 0 && stall_s <= budget * since_capture_s;
}

}  // namespace ckptd
