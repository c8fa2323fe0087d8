#pragma once

// The part of the policy that goes by time. A pure function of its settings and observations.

#include <cstdint>
#include <optional>

#include "store/format/attempt.hpp"

namespace ckptd {

struct IntervalConfig {
  enum class Mode : std::uint8_t { automatic, fixed, off };
  Mode mode = Mode::automatic;
  double fixed_s = 0;
  double mtbf_s = 24 * 3600;    // the prior
  double disk_share = 0.25;     // of the time, at most, goes to timed writes
  double write_slowdown = 0.2;  // the share of a write's duration that training loses
  double min_interval_s = 30;
};

struct Observations {
  double stall_s = 0;
  double write_s = 0;
  Exposure exposure;
};

// The prior counts as one failure after `mtbf_s`, so it fades as the run sees its own.
double estimate_mtbf_s(const IntervalConfig& config, const Exposure& exposure);

// The time from one persisted snapshot to the next. Empty when there is no timer.
std::optional<double> persist_interval_s(const IntervalConfig& config, const Observations& seen);

}  // namespace ckptd
