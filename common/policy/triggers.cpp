#include "common/policy/triggers.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "common/policy/troubles.hpp"
#include "common/state/description.hpp"

namespace ckptd {
namespace {

constexpr int kWarmUp = 10;
constexpr int kMemory = 50;
// A very smooth loss has almost no variance, which would make any ripple a spike.
constexpr double kLeastSpike = 0.1;

std::span<const double> values_of(const Metrics& metrics, std::string_view name) {
  const auto found = metrics.find(name);
  if (found == metrics.end()) return {};
  if (const auto* one = std::get_if<double>(&found->second)) return {one, 1};
  return std::get<std::vector<double>>(found->second);
}

bool any_above(const Metrics& metrics, std::string_view name, double limit) {
  const auto values = values_of(metrics, name);
  return std::any_of(values.begin(), values.end(), [limit](double value) { return value > limit; });
}

double deviation(std::span<const double> values, double mean) {
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / static_cast<double>(values.size()));
}

}  // namespace

std::optional<std::int64_t> Schedule::next_after(std::int64_t step) const {
  step = std::max<std::int64_t>(step, 0);
  for (const Stage& stage : stages) {
    if (stage.until <= step) continue;
    if (stage.every > 0) {
      const std::int64_t distance = stage.every - step % stage.every;
      if (distance <= stage.until - step) return step + distance;
    }
    step = stage.until;
  }
  return std::nullopt;
}

bool Schedule::due(std::int64_t previous, std::int64_t step) const {
  const auto next = next_after(previous);
  return next && *next <= step;
}

std::optional<HealthMonitor::Series> HealthMonitor::Series::add(std::int64_t at_step,
                                                                std::optional<double> value) {
  if (!value || !std::isfinite(*value) || at_step <= step) return std::nullopt;
  const Series before = *this;
  step = at_step;
  count = std::min(count + 1, kMemory);
  const double weight = 1.0 / count;
  const double change = *value - mean;
  mean += weight * change;
  variance = (1 - weight) * (variance + weight * change * change);
  return before.count >= kWarmUp ? std::optional(before) : std::nullopt;
}

Cause gravest_of(const CauseSet& causes) {
  for (std::size_t i = 0; i < kCauseCount; ++i) {
    if (causes[i]) return static_cast<Cause>(i);
  }
  return Cause::none;
}

bool HealthMonitor::is_loss_spike(const Series& past, double loss) const {
  const double margin =
      std::max(config_.loss_spike * std::sqrt(past.variance), kLeastSpike * std::abs(past.mean));
  return past.count >= kWarmUp && loss > past.mean + margin;
}

bool HealthMonitor::is_gradient_spike(const Series& past, double norm) const {
  return past.count >= kWarmUp && norm > config_.grad_norm_spike * past.mean;
}

void HealthMonitor::follow_trouble(std::int64_t step, const Metrics& metrics, const Means& before,
                                   Verdict& verdict) {
  const auto loss = metric_mean(metrics, "loss");
  const auto norm = metric_mean(metrics, "grad_norm");
  const bool was_troubled = is_troubled_ && step - first_troubled_step_ < kLongestTrouble;
  if (was_troubled && verdict.trouble == Cause::none) {
    if (norm && is_gradient_spike(calm_.grad_norm, *norm)) verdict.trouble = Cause::gradient_spike;
    if (loss && is_loss_spike(calm_.loss, *loss)) verdict.trouble = Cause::loss_spike;
  }
  if (verdict.trouble == Cause::none) {
    const bool shows_enough = loss || (norm && means_.loss.count == 0);
    if (shows_enough && step > last_troubled_step_) is_troubled_ = false;
    return;
  }
  if (!was_troubled && (first_troubled_step_ < 0 || step - last_troubled_step_ > kTroubleGap)) {
    calm_ = before;
    first_troubled_step_ = step;
  }
  is_troubled_ = true;
  last_troubled_step_ = std::max(last_troubled_step_, step);
  const bool is_norm = verdict.trouble == Cause::gradient_spike;
  const Series& usual = is_norm ? calm_.grad_norm : calm_.loss;
  verdict.figures =
      cat(is_norm ? "grad_norm" : "loss", " is ", format_roughly((is_norm ? norm : loss).value_or(0)),
          usual.count > 0 ? cat(", and was about ", format_roughly(usual.mean)) : "");
}

void HealthMonitor::rearm_at(std::int64_t step) {
  Means kept = first_troubled_step_ > step ? calm_ : means_;
  // Much earlier the loss was another, and new means are ready by the time that training is here again.
  if (std::max(kept.loss.step, kept.grad_norm.step) - step > 2 * std::int64_t{kWarmUp}) kept = {};
  kept.loss.step = kept.grad_norm.step = -1;
  *this = HealthMonitor(config_);
  means_ = kept;
}

HealthMonitor::Verdict HealthMonitor::observe(std::int64_t step, const Metrics& metrics, double now_s) {
  Verdict verdict;
  if (!config_.enabled || metrics.empty()) return verdict;
  const auto raise = [&](Cause cause, bool condition) {
    if (condition && threatens_weights(cause) && verdict.trouble == Cause::none) verdict.trouble = cause;
    auto& fired_at_s = fired_at_s_[static_cast<std::size_t>(cause)];
    if (!condition || (fired_at_s && now_s - *fired_at_s < config_.cooldown_s)) return;
    fired_at_s = now_s;
    verdict.alarms.set(static_cast<std::size_t>(cause));
  };

  const Means before = means_;
  raise(Cause::loss_not_finite, !loss_is_finite(metrics));
  const auto loss = metric_mean(metrics, "loss");
  if (const auto past = means_.loss.add(step, loss)) raise(Cause::loss_spike, is_loss_spike(*past, *loss));
  const auto norm = metric_mean(metrics, "grad_norm");
  raise(Cause::gradient_spike, norm && !std::isfinite(*norm));
  if (const auto past = means_.grad_norm.add(step, norm))
    raise(Cause::gradient_spike, is_gradient_spike(*past, *norm));
  follow_trouble(step, metrics, before, verdict);

  const auto throughput = metric_mean(metrics, "throughput");
  if (const auto past = throughput_.add(step, throughput)) {
    raise(Cause::slowdown, *throughput < config_.throughput_drop * past->mean);
  }
  const auto step_time = metric_mean(metrics, "step_time");
  if (const auto past = step_time_.add(step, step_time)) {
    raise(Cause::slowdown, *step_time * config_.throughput_drop > past->mean);
  }
  if (const auto mean = metric_mean(metrics, "gpu_utilization")) {
    raise(Cause::gpus_uneven,
          deviation(values_of(metrics, "gpu_utilization"), *mean) > config_.gpu_utilization_spread);
    raise(Cause::gpus_idle, *mean < config_.gpu_utilization_min);
  }
  raise(Cause::memory_pressure, any_above(metrics, "memory_usage", config_.memory_usage_max));
  raise(Cause::network_saturated,
        any_above(metrics, "communication_overhead", config_.communication_overhead_max) ||
            any_above(metrics, "bandwidth_utilization", config_.bandwidth_utilization_max));
  return verdict;
}

}  // namespace ckptd
