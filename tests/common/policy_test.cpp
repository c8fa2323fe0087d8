// When to persist, what to keep, and how the disk and memory are shared.

#include <algorithm>
#include <cmath>
#include <thread>

#include "common/os/memory.hpp"
#include "common/os/system.hpp"
#include "common/policy/triggers.hpp"
#include "daemon/core/base/disk_share.hpp"
#include "daemon/core/base/interval.hpp"
#include "store/history/retention.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

using Steps = std::vector<std::int64_t>;
using Values = std::vector<double>;

Metrics calm(std::int64_t step) {
  return {{"loss", step % 2 == 0 ? 2.0 : 2.1},
          {"grad_norm", 1.0},
          {"throughput", 100.0},
          {"step_time", 1.0},
          {"gpu_utilization", Values{0.9, 0.95}},
          {"memory_usage", Values{0.5, 0.6}},
          {"communication_overhead", 0.1},
          {"bandwidth_utilization", 0.3}};
}

// A job that has trained calmly for a while, on a simulated clock.
class Watched {
 public:
  explicit Watched(const HealthConfig& config = {}) : monitor_(config) { settle(); }

  void settle() {
    for (int i = 0; i < 400; ++i) REQUIRE(step("other", 0.0) == Cause::none);
  }
  Cause step(const std::string& name, const Metric& value) {
    Metrics metrics = calm(++step_);
    metrics[name] = value;
    return gravest_of(monitor_.observe(step_, metrics, static_cast<double>(step_)).alarms);
  }

 private:
  HealthMonitor monitor_;
  std::int64_t step_ = 0;
};

struct Kept {
  // Each checkpoint has 100 bytes of its own.
  Entry& add(std::int64_t step, std::uint32_t attempt = 1) {
    const CheckpointId id{attempt, step};
    return entries[id] = {{.id = id, .packs = {{id.name(), 100}}}, {}};
  }
  [[nodiscard]] Steps under(const Retention& retention) const {
    const auto removals = plan_removals(entries, retention);
    Steps steps;
    for (const auto& [id, entry] : entries) {
      if (!std::ranges::binary_search(removals, id)) steps.push_back(id.step);
    }
    return steps;
  }

  std::map<CheckpointId, Entry> entries;
};

}  // namespace

TEST_CASE("The first stage whose end is not passed applies", "[policy]") {
  const Schedule schedule{{{10, 35}, {0, 100}, {50, 200}}};
  Steps due;
  for (std::int64_t step = 0; step <= 400; ++step) {
    if (schedule.due(step - 1, step)) due.push_back(step);
  }
  CHECK(due == Steps{10, 20, 30, 150, 200});
  CHECK(schedule.due(28, 33));  // a trainer that skips the very step still meets it
  CHECK_FALSE(schedule.due(30, 149));
  CHECK_FALSE(Schedule().next_after(INT64_MAX - 1));
}

TEST_CASE("Each health trigger fires past its threshold, and then cools down", "[policy]") {
  struct Trigger {
    const char* metric;
    Metric harmless;
    Metric alarming;
    Cause cause;
  };
  for (const auto& [metric, harmless, alarming, cause] :
       std::vector<Trigger>{{"loss", 0.0, std::nan(""), Cause::loss_not_finite},
                            {"loss", 2.3, 2.6, Cause::loss_spike},
                            {"grad_norm", 9.0, 13.0, Cause::gradient_spike},
                            {"grad_norm", 0.0, HUGE_VAL, Cause::gradient_spike},
                            {"throughput", 55.0, 45.0, Cause::slowdown},
                            {"step_time", 1.9, 2.2, Cause::slowdown},
                            {"gpu_utilization", Values{0.51, 0.52}, Values{0.48, 0.49}, Cause::gpus_idle},
                            {"gpu_utilization", Values{0.81, 1.0}, Values{0.79, 1.0}, Cause::gpus_uneven},
                            {"memory_usage", Values{0.1, 0.94}, Values{0.1, 0.96}, Cause::memory_pressure},
                            {"communication_overhead", 0.49, 0.51, Cause::network_saturated},
                            {"bandwidth_utilization", 0.94, 0.96, Cause::network_saturated}}) {
    INFO(metric << ": " << detail_of(cause));
    Watched job;
    CHECK(job.step(metric, harmless) == Cause::none);
    CHECK(job.step(metric, alarming) == cause);
    job.settle();
    CHECK(job.step(metric, alarming) == Cause::none);
    job.settle();
    CHECK(job.step(metric, alarming) == cause);
    CHECK(Watched({.enabled = false}).step(metric, alarming) == Cause::none);
  }
}

TEST_CASE("A lasting condition fires once for each cooldown, and hides no other", "[policy]") {
  Watched job({.cooldown_s = 100});
  Steps fired;
  for (int second = 0; second < 250; ++second) {
    if (job.step("memory_usage", 0.99) != Cause::none) fired.push_back(second);
  }
  CHECK(fired == Steps{0, 100, 200});
  CHECK(job.step("loss", HUGE_VAL) == Cause::loss_not_finite);
}

TEST_CASE("Spikes are judged only after enough distinct steps", "[policy]") {
  HealthMonitor monitor;
  for (int again = 0; again < 50; ++again) monitor.observe(1, {{"loss", 1.0}}, 0);
  CHECK(monitor.observe(2, {{"loss", 100.0}}, 0).alarms.none());
}

TEST_CASE("The automatic interval follows Young's rule within its bounds, and learns", "[policy]") {
  const auto near = [](std::optional<double> value, double expected) {
    return std::abs(value.value() / expected - 1) < 0.01;
  };
  const IntervalConfig config{.mtbf_s = 90'000, .disk_share = 0.1};
  // A stall of 1 s and a fifth of a write of 5 s cost 2 s, and sqrt(2 * 2 * 90000) is 600.
  CHECK(near(persist_interval_s(config, {1, 5, {}}), 600));
  CHECK(near(persist_interval_s(config, {1, 5, {.seconds = 0, .losses = 3}}), 300));
  CHECK(near(persist_interval_s(config, {1, 5, {.seconds = 270'000, .losses = 0}}), 1200));
  CHECK(near(estimate_mtbf_s(config, {.seconds = 2e7, .losses = 20'000}), 1000));

  CHECK(near(persist_interval_s(config, {1, 1000, {}}), 1000 / config.disk_share));
  CHECK(near(persist_interval_s(config, {}), config.min_interval_s));
  CHECK(near(persist_interval_s({.mode = IntervalConfig::Mode::fixed, .fixed_s = 7}, {1, 5, {}}), 7));
  CHECK_FALSE(persist_interval_s({.mode = IntervalConfig::Mode::off}, {1, 5, {}}));
}

TEST_CASE_METHOD(Kept, "Retention keeps the last, the best, the multiples and the pinned", "[retention]") {
  for (std::int64_t step = 1; step <= 10; ++step)
    add(step).record.metrics["loss"] = std::abs(3.0 - static_cast<double>(step));
  CHECK(under({.keep_last = 2}) == Steps{9, 10});
  CHECK(under({.keep_last = 1, .keep_every = 4}) == Steps{4, 8, 10});
  CHECK(under({.keep_last = 1, .keep_best = 2}) == Steps{3, 4, 10});
  CHECK(under({.keep_last = 1, .keep_best = 2, .ranking = {"loss", true}}) == Steps{9, 10});
  add(5).marks.pinned = true;
  add(2, 2);  // a later attempt went back
  CHECK(under({.keep_last = 1}) == Steps{5, 2});
}

TEST_CASE_METHOD(Kept, "A temporary checkpoint goes once a newer one is durable, unless protected",
                 "[retention]") {
  add(1);
  for (std::int64_t step = 2; step <= 7; ++step) {
    Entry& entry = add(step);
    entry.record.temporary = true;
    entry.record.protect = step <= 4;
    entry.marks.regular = step == 5;
  }
  CHECK(under({.keep_last = 2, .keep_protected = 2}) == Steps{1, 3, 4, 5, 7});
}

TEST_CASE_METHOD(Kept, "A quota takes the recent before the chosen, and counts shared packs once",
                 "[retention]") {
  for (std::int64_t step = 1; step <= 5; ++step) add(step).record.packs["frozen"] = 1000;
  CHECK(under({.keep_every = 2, .max_bytes = 1500}) == Steps{1, 2, 3, 4, 5});
  CHECK(under({.keep_every = 2, .max_bytes = 1300}) == Steps{2, 4, 5});
  CHECK(under({.keep_every = 2, .max_bytes = 1299}) == Steps{4, 5});
  CHECK(under({.keep_every = 2, .max_bytes = 1}) == Steps{5});
}

TEST_CASE("No settings remove the newest, the newest healthy or a pinned checkpoint", "[retention]") {
  Random random(1);
  for (int round = 0; round < 500; ++round) {
    Kept kept;
    Steps sacred;
    std::int64_t newest_healthy = 12;
    for (std::int64_t step = 1; step <= 12; ++step) {
      Entry& entry = kept.add(step);
      entry.record.temporary = random() % 2 == 0;
      entry.record.protect = random() % 4 == 0;
      if ((entry.record.healthy = random() % 3 == 0)) newest_healthy = step;
      if ((entry.marks.pinned = random() % 8 == 0)) sacred.push_back(step);
    }
    sacred.insert(sacred.end(), {12, newest_healthy});
    const Steps steps =
        kept.under({random() % 3, random() % 4, random() % 2, random() % 3, random() % 3 * 150});
    for (const std::int64_t step : sacred) REQUIRE(std::ranges::binary_search(steps, step));
  }
}

TEST_CASE("An emergency pauses other writes for as long as it makes progress", "[disk_share]") {
  DiskShare share;
  std::atomic<std::uint64_t> progress = 0;
  std::atomic<std::uint64_t> waiting = 0;
  WritePacer ordinary(share, 0, waiting);
  WritePacer emergency(share, 0, progress);
  emergency.set_urgent(true);
  emergency.before_write(kMiB);
  CHECK(progress == 0);

  SECTION("until it ends") {
    // A time far ahead stands for unbroken progress, however the test's threads are scheduled.
    share.emergency_progress_at_s = monotonic_seconds() + 3600;
    std::atomic<bool> written = false;
    std::thread writer([&] {
      ordinary.before_write(kMiB);
      written = true;
    });
    while (waiting < 5 && !written) std::this_thread::yield();
    CHECK_FALSE(written);
    emergency.set_urgent(false);
    writer.join();
  }
  SECTION("but not once it hangs") {
    const double long_ago_s = monotonic_seconds() - 60;
    share.emergency_progress_at_s = long_ago_s;
    ordinary.before_write(kMiB);
    CHECK(waiting == 0);
    emergency.on_progress();
    CHECK(share.emergency_progress_at_s.load() > long_ago_s);
  }
}

TEST_CASE_METHOD(TempDir, "Memory is the least that the machine and any cgroup above allow", "[memory]") {
  const auto sizes = [this] {
    const MemoryInfo info = read_memory_info(root);
    return std::vector{info.total_bytes, info.available_bytes};
  };
  using Sizes = std::vector<std::uint64_t>;
  write_file(root / "proc/meminfo", "MemTotal:  1000 kB\nMemFree:  1 kB\nMemAvailable:  500 kB\n");
  CHECK(sizes() == Sizes{1'024'000, 512'000});

  SECTION("version 2") {
    const auto job = root / "sys/fs/cgroup/job";
    write_file(root / "proc/self/cgroup", "0::/job/step\n");
    write_file(job / "step/memory.max", "max\n");
    write_file(job / "memory.max", "9000\n");
    write_file(job / "memory.current", "5000\n");
    write_file(job / "memory.stat", "anon 2000\ninactive_file 1000\nactive_file 2000\n");
    CHECK(sizes() == Sizes{9000, 7000});  // the page cache can be had
  }
  SECTION("version 1, in a container that sees only its own group") {
    const auto mount = root / "sys/fs/cgroup/memory";
    write_file(root / "proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n");
    write_file(mount / "memory.limit_in_bytes", "8000\n");
    write_file(mount / "memory.usage_in_bytes", "9500\n");
    write_file(mount / "memory.stat", "inactive_file 9000\ntotal_inactive_file 1000\n");
    CHECK(sizes() == Sizes{8000, 0});
  }
}

}  // namespace ckptd::test
