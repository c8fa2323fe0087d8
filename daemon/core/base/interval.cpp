#include "daemon/core/base/interval.hpp"

#include <algorithm>
#include <cmath>

namespace ckptd {

double estimate_mtbf_s(const IntervalConfig& config, const Exposure& exposure) {
  return (config.mtbf_s + exposure.seconds) / (1.0 + exposure.losses);
}

std::optional<double> persist_interval_s(const IntervalConfig& config, const Observations& seen) {
  if (config.mode == IntervalConfig::Mode::off) return std::nullopt;
  if (config.mode == IntervalConfig::Mode::fixed) return config.fixed_s;
  const double cost_s = seen.stall_s + config.write_slowdown * seen.write_s;
  const double mtbf_s = estimate_mtbf_s(config, seen.exposure);
  // Young's interval, with the correction from Daly for a cost that is not small beside the MTBF.
  const double x = std::min(cost_s / (2 * mtbf_s), 1.0);
  const double best_s = std::sqrt(2 * cost_s * mtbf_s) * (1 + std::sqrt(x) / 3 + x / 9);
  return std::max({best_s, seen.write_s / config.disk_share, config.min_interval_s});
}

}  // namespace ckptd
