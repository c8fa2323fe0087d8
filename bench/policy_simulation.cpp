// Drives the daemon's policy through seeded failure traces, and prints each policy's wasted time as JSON.
//
// A checkpoint stalls training, and then slows it while it is written. A failure takes the ring with it, so
// it loses all work since the newest snapshot whose write had ended. Restarts take no time here: they cost
// every policy the same, and would only flatter the ratios.

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>
#include <vector>

#include "common/policy/triggers.hpp"
#include "common/state/json.hpp"
#include "daemon/core/base/interval.hpp"

namespace ckptd {
namespace {

constexpr double kHour_s = 3600;
constexpr double kDay_s = 24 * kHour_s;
constexpr double kJob_s = 14 * kDay_s;
constexpr double kStep_s = 1;
constexpr double kStall_s = 0.1;
constexpr double kWriteSlowdown = IntervalConfig().write_slowdown;
constexpr std::uint64_t kSeed = 1;
constexpr std::size_t kLeastFailures = 10'000;
constexpr std::size_t kRememberedAttempts = 64;  // as in read_exposure

// How long each attempt of one job lives. All but the last end in a failure.
using Job = std::vector<double>;

struct Policy {
  IntervalConfig interval{.mode = IntervalConfig::Mode::off};
  Schedule schedule{{}};
};

Policy fixed(double interval_s) { return {{.mode = IntervalConfig::Mode::fixed, .fixed_s = interval_s}}; }
Policy automatic(double prior_s) { return {{.mtbf_s = prior_s}}; }
double cost_s(double write_s) { return kStall_s + kWriteSlowdown * write_s; }

std::vector<Job> make_jobs(double mtbf_s) {
  std::mt19937_64 random(kSeed);
  // The standard library's distributions differ from one implementation to the next.
  const auto life_s = [&] {
    return -mtbf_s * std::log1p(-std::ldexp(static_cast<double>(random() >> 11), -53));
  };
  std::vector<Job> jobs;
  for (std::size_t failures = 0; failures < kLeastFailures; failures += jobs.back().size() - 1) {
    Job& job = jobs.emplace_back();
    for (double left_s = kJob_s; left_s > 0; left_s -= job.back()) job.push_back(std::min(left_s, life_s()));
  }
  return jobs;
}

std::int64_t steps_to_next_snapshot(const Policy& policy, const Observations& seen, std::int64_t step) {
  const auto steps_in = [&seen](double seconds) {
    return static_cast<std::int64_t>(std::ceil((seconds - cost_s(seen.write_s)) / kStep_s));
  };
  auto steps = static_cast<std::int64_t>(kJob_s / kStep_s);
  if (const auto interval_s = persist_interval_s(policy.interval, seen)) steps = steps_in(*interval_s);
  if (const auto next = policy.schedule.next_after(step)) steps = std::min(steps, *next - step);
  return std::max(steps, steps_in(kStall_s + seen.write_s));  // one write at a time
}

// The step that the next attempt starts from, or at which the job ends.
std::int64_t run_attempt(const Policy& policy, Observations seen, std::int64_t step, double life_s,
                         bool fails) {
  const double earlier_s = seen.exposure.seconds;
  double spent_s = 0;  // on steps up to `step`, and on their checkpoints
  while (true) {
    seen.exposure.seconds = earlier_s + spent_s;
    const std::int64_t steps = steps_to_next_snapshot(policy, seen, step);
    const double snapshot_at_s = spent_s + static_cast<double>(steps) * kStep_s;
    if (snapshot_at_s + kStall_s + seen.write_s > life_s) break;
    step += steps;
    spent_s = snapshot_at_s + cost_s(seen.write_s);
  }
  return fails ? step : step + static_cast<std::int64_t>((life_s - spent_s) / kStep_s);
}

// The share of the wall time that did not end up as kept steps.
double wasted_share(const Policy& policy, const std::vector<Job>& jobs, double write_s) {
  double kept_s = 0;
  for (const Job& job : jobs) {
    std::int64_t step = 0;
    Observations seen{kStall_s, write_s, {}};
    for (std::size_t attempt = 0; attempt < job.size(); ++attempt) {
      step = run_attempt(policy, seen, step, job[attempt], attempt + 1 < job.size());
      seen.exposure.seconds += job[attempt];
      if (attempt < kRememberedAttempts) {
        ++seen.exposure.losses;
      } else {
        seen.exposure.seconds -= job[attempt - kRememberedAttempts];
      }
    }
    kept_s += static_cast<double>(step) * kStep_s;
  }
  return 1 - kept_s / (kJob_s * static_cast<double>(jobs.size()));
}

// The least waste, and its interval. It searches in steps of 3% from a quarter to four times Young's
// interval.
std::pair<double, double> best_fixed(const std::vector<Job>& jobs, double mtbf_s, double write_s) {
  const double young_s = std::sqrt(2 * cost_s(write_s) * mtbf_s);
  std::pair best{1.0, 0.0};
  for (int notch = -47; notch <= 47; ++notch) {
    const double interval_s = young_s * std::pow(1.03, notch);
    best = std::min(best, {wasted_share(fixed(interval_s), jobs, write_s), interval_s});
  }
  return best;
}

Value simulate(double mtbf_s, double write_s) {
  const auto jobs = make_jobs(mtbf_s);
  const auto waste = [&](const Policy& policy) { return wasted_share(policy, jobs, write_s); };
  const auto [least, best_interval_s] = best_fixed(jobs, mtbf_s, write_s);
  return Dict{{"mtbf_s", mtbf_s},
              {"best_interval_s", best_interval_s},
              {"wasted", Dict{{"best fixed", least},
                              {"auto", waste(automatic(mtbf_s))},
                              {"auto, prior 10x high", waste(automatic(mtbf_s * 10))},
                              {"auto, prior 10x low", waste(automatic(mtbf_s / 10))},
                              {"auto, no disk share", waste({{.mtbf_s = mtbf_s, .disk_share = 1}})},
                              {"defaults", waste({IntervalConfig(), Schedule()})},
                              {"every 1000 steps", waste({.schedule = Schedule{{{1000}}}})},
                              {"every 30 minutes", waste(fixed(kHour_s / 2))}}}};
}

Value simulate_all() {
  List scenarios;
  for (const double write_s : {5.0, 60.0}) {
    List points;
    for (const double hours : {0.5, 1.0, 3.0, 8.0, 24.0, 72.0, 168.0})
      points.push_back(simulate(hours * kHour_s, write_s));
    scenarios.emplace_back(Dict{{"write_s", write_s}, {"points", std::move(points)}});
  }
  return Dict{{"job_s", kJob_s},
              {"step_s", kStep_s},
              {"stall_s", kStall_s},
              {"write_slowdown", kWriteSlowdown},
              {"disk_share", IntervalConfig().disk_share},
              {"least_failures", kLeastFailures},
              {"scenarios", std::move(scenarios)}};
}

}  // namespace
}  // namespace ckptd

int main() { std::cout << ckptd::to_json(ckptd::simulate_all(), 2) << '\n'; }
