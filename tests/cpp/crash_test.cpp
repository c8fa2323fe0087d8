// Power cuts, kills and errors under the real daemon core and store. See docs/guarantees.md for longer runs.

#include <iostream>

#include "common/text.hpp"
#include "tests/cpp/simulation/cluster.hpp"
#include "tests/cpp/support.hpp"

namespace ckptd::test {
namespace {

enum class Fault : std::uint8_t { power_cut, kill, no_space, io_error };
constexpr std::array kFaults{Fault::power_cut, Fault::kill, Fault::no_space, Fault::io_error};

std::uint64_t setting(const char* variable, std::uint64_t otherwise) {
  const std::string text = environment(variable);
  return text.empty() ? otherwise : std::stoull(text);
}

int strike(Cluster& cluster, const Volume::Operation& operation, Fault fault) {
  if (fault == Fault::power_cut) cluster.volume.cut_power();
  if (fault == Fault::kill) operation.process.dead = true;
  return fault == Fault::no_space ? ENOSPC : EIO;
}

// Saves, retention, an emergency with a step that one rank lacks, the next job's recovery, and a prune.
void live_a_life(Cluster& cluster, std::uint32_t world_size) {
  cluster.start_job(world_size);
  for (int i = 0; i < 3; ++i) cluster.save();
  cluster.capture(Cause::none);
  cluster.capture(Cause::none, world_size - 1);
  cluster.drain();
  cluster.start_job(world_size);
  cluster.save();
  cluster.prune(1);
}

void check_after_a_power_cut(Cluster& cluster, std::uint32_t world_size) {
  cluster.volume.intercept = nullptr;
  cluster.volume.cut_power();
  cluster.power_on();
  cluster.check();
  cluster.start_job(world_size);
  cluster.save();
  cluster.drain();
  cluster.check_is_tidy();
}

using Omits = std::function<bool(const Volume::Operation&, const std::string& previous_path)>;

// Returns whether the life was long enough to reach that operation.
bool strike_at(std::uint64_t position, Fault fault, std::uint32_t world_size, std::uint64_t seed,
               const Omits& omits = {}) {
  Cluster cluster(seed, false);
  std::uint64_t count = 0;
  std::string previous;
  cluster.volume.intercept = [&](const Volume::Operation& operation) {
    if (count++ == position) return strike(cluster, operation, fault);
    const bool omitted = omits && omits(operation, previous);
    if (operation.verb == "rename" || operation.verb == "link") previous = operation.path;
    return omitted ? Volume::kPretend : 0;
  };
  live_a_life(cluster, world_size);
  check_after_a_power_cut(cluster, world_size);
  return count > position;
}

// With several ranks this is case H3. CKPTD_STRIDE=1 tries every fault at every operation.
void strike_everywhere(std::uint32_t world_size, std::uint64_t usual_stride) {
  const std::uint64_t stride = setting("CKPTD_STRIDE", usual_stride);
  std::uint64_t index = 0;
  for (bool reached = true; reached; index += stride) {
    const std::uint64_t position = index / kFaults.size();
    INFO("fault " << index % kFaults.size() << " at operation " << position);
    REQUIRE_NOTHROW(
        reached = strike_at(position, kFaults[index % kFaults.size()], world_size, setting("CKPTD_SEED", 0)));
  }
  CHECK(index > 200 * kFaults.size());
}

TEST_CASE("One rank loses nothing to a crash or an error at any operation") { strike_everywhere(1, 3); }

TEST_CASE("Several ranks lose nothing to a crash or an error at any operation") { strike_everywhere(3, 13); }

TEST_CASE("Leaving out any one of the commit's syncs is found out") {
  const auto file_sync = [](const std::string& part) -> Omits {
    return [part](const auto& operation, const auto&) {
      return operation.verb == "sync" && contains(operation.path, part);
    };
  };
  const auto directory_sync = [](const std::string& path) -> Omits {
    return [path](const auto& operation, const auto&) {
      return operation.verb == "syncdir" && operation.path == path;
    };
  };
  const auto sync_after = [](const std::string& name) -> Omits {
    return [name](const auto& operation, const std::string& previous) {
      return operation.verb == "syncdir" && previous == cat(operation.path, '/', name);
    };
  };
  const std::map<std::string, Omits> omissions{{"a pack", file_sync(".pack")},
                                               {"packs/", directory_sync("packs")},
                                               {"checkpoints/", directory_sync("checkpoints")},
                                               {"the manifest", file_sync(".manifest")},
                                               {"the manifest's name", sync_after("rank-0.manifest")},
                                               {"the record", file_sync("metadata.json")},
                                               {"the record's name", sync_after("metadata.json")}};
  for (const auto& [what, omits] : omissions) {
    INFO("without the sync of " << what);
    const auto search = [&omitted = omits] {
      // From the first commit on.
      for (std::uint64_t seed = 0; seed < 2000; ++seed)
        strike_at(60 + seed % 50, Fault::power_cut, 1, seed, omitted);
    };
    CHECK_THROWS_AS(search(), Violation);
  }
}

TEST_CASE("A prune does not rely on a record that its daemon did not live to sync") {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    Cluster cluster(seed, false);
    cluster.start_job(1);
    cluster.save();
    bool linked = false;
    cluster.volume.intercept = [&linked](const Volume::Operation& operation) {
      if (std::exchange(linked, operation.verb == "link")) operation.process.dead = true;
      return 0;
    };
    cluster.capture(Cause::demanded);
    cluster.prune(1);
    REQUIRE_NOTHROW(check_after_a_power_cut(cluster, 1));
  }
}

// Returns the number of power cuts and kills.
std::uint64_t live_at_random(std::uint64_t seed, bool listings_lag) {
  Random random(seed);
  Cluster cluster(seed, listings_lag);
  std::uint64_t crashes = 0;
  std::uint64_t countdown = random() % 100;
  std::uint64_t errors_left = 0;
  cluster.volume.intercept = [&](const Volume::Operation& operation) {
    if (errors_left > 0) return --errors_left, ENOSPC;
    if (countdown-- > 0) return 0;
    countdown = random() % (random() % 2 == 0 ? 40 : 400);
    const Fault fault = kFaults[random() % kFaults.size()];
    crashes += fault == Fault::power_cut || fault == Fault::kill ? 1 : 0;
    if (fault == Fault::no_space) errors_left = random() % 6;
    return strike(cluster, operation, fault);
  };
  for (int action = 0; action < 60; ++action) {
    const std::uint64_t choice = random() % 20;
    if (!cluster.has_power()) {
      cluster.power_on();
      cluster.check();
    } else if (!cluster.has_job() || choice == 0) {
      cluster.start_job(1 + random() % 3);
    } else if (choice == 1) {
      cluster.capture(Cause::none, 1);
      cluster.kill_trainers();
    } else if (choice == 2) {
      cluster.lose_node(random() % 2);
    } else if (choice == 3) {
      cluster.prune(1 + random() % 2);
      cluster.check();
    } else if (choice == 4) {
      cluster.go_back();
    } else if (choice < 12) {
      cluster.capture(std::array{Cause::none, Cause::timed, Cause::scheduled}[random() % 3]);
    } else {
      cluster.save();
    }
  }
  check_after_a_power_cut(cluster, 1 + random() % 3);
  return crashes;
}

void live_until(std::uint64_t wanted_crashes, bool listings_lag) {
  std::uint64_t crashes = 0;
  const std::uint64_t first = setting("CKPTD_SEED", 0);
  std::uint64_t seed = first;
  for (; crashes < setting("CKPTD_CRASHES", wanted_crashes); ++seed) {
    INFO("replay with CKPTD_SEED=" << seed << " CKPTD_TRACE=1");
    REQUIRE_NOTHROW(crashes += live_at_random(seed, listings_lag));
  }
  std::cout << crashes << " simulated crashes in " << seed - first << " histories\n";
}

TEST_CASE("Random histories of crashes lose nothing") { live_until(400, false); }

// Case H7.
TEST_CASE("Two daemons whose listings lag remove none of each other's work") { live_until(400, true); }

TEST_CASE("A seed replays its history") {
  const auto trace = [] {
    Cluster cluster(7, false);
    std::string verbs;
    cluster.volume.intercept = [&verbs](const Volume::Operation& operation) {
      return verbs += operation.verb, 0;
    };
    live_a_life(cluster, 3);
    return verbs;
  };
  CHECK((trace() == trace() && live_at_random(5, true) == live_at_random(5, true)));
}

}  // namespace
}  // namespace ckptd::test
