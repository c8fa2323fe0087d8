// Power cuts, kills and errors under the real client, daemon core and store. See docs/guarantees.md for
// longer runs.

#include <iostream>

#include "common/state/tree_codec.hpp"
#include "libclient/session/slot_loan.hpp"
#include "store/commit/joint.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"
#include "store/history/archive.hpp"
#include "store/history/verify.hpp"
#include "tests/simulation/cluster.hpp"
#include "tests/support/dense_chunks.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

using Memory = Cluster::Memory;

enum class Fault : std::uint8_t { power_cut, kill, no_space, io_error };
constexpr std::array kFaults{Fault::power_cut, Fault::kill, Fault::no_space, Fault::io_error};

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

// One import makes the run, a job goes on from it, and another is added to that history.
void import_twice(Cluster& cluster, std::uint32_t world_size) {
  cluster.import_state();
  cluster.start_job(world_size);
  cluster.save();
  cluster.import_state();
}

void check_after_a_power_cut(Cluster& cluster, std::uint32_t world_size) {
  cluster.volume.intercept = nullptr;
  cluster.sleeps_per_kill = 0;
  cluster.volume.cut_power();
  cluster.power_on();
  cluster.check();
  cluster.start_job(world_size);
  cluster.save();
  cluster.drain();
  cluster.check_is_tidy();
}

using Life = void (*)(Cluster&, std::uint32_t world_size);

// Returns whether the life was long enough to reach that operation.
bool strike_at(std::uint64_t position, Fault fault, Life life, std::uint32_t world_size, Memory memory) {
  Cluster cluster(setting("CKPTD_SEED", 0) + position, false, {memory, memory});
  std::uint64_t count = 0;
  cluster.volume.intercept = [&](const Volume::Operation& operation) {
    return count++ == position ? strike(cluster, operation, fault) : 0;
  };
  life(cluster, world_size);
  check_after_a_power_cut(cluster, world_size);
  return count > position;
}

// CKPTD_STRIDE=1 tries every fault at every operation. Returns the number of operations.
std::uint64_t strike_everywhere(Life life, std::uint32_t world_size, std::uint64_t usual_stride,
                                Memory memory = Memory::ample) {
  const std::uint64_t stride = setting("CKPTD_STRIDE", usual_stride);
  std::uint64_t index = 0;
  for (bool reached = true; reached; index += stride) {
    const std::uint64_t position = index / kFaults.size();
    INFO("fault " << index % kFaults.size() << " at operation " << position);
    REQUIRE_NOTHROW(reached = strike_at(position, kFaults[index % kFaults.size()], life, world_size, memory));
  }
  std::cout << index / stride << " faults among " << index / kFaults.size() << " operations\n";
  return index / kFaults.size();
}

TEST_CASE("One rank loses nothing to a crash or an error at any operation") {
  CHECK(strike_everywhere(live_a_life, 1, 3) > 200);
}

TEST_CASE("Several ranks lose nothing to a crash or an error at any operation") {
  CHECK(strike_everywhere(live_a_life, 3, 13) > 200);
}

TEST_CASE("With one slot or none, nothing is lost to a crash or an error at any operation") {
  const Memory memory = GENERATE(Memory::one_slot, Memory::none);
  INFO("memory " << static_cast<int>(memory));
  CHECK(strike_everywhere(live_a_life, 1, 13, memory) > 100);
  CHECK(strike_everywhere(live_a_life, 3, 61, memory) > 100);
}

TEST_CASE("An import loses nothing to a crash or an error at any operation") {
  CHECK(strike_everywhere(import_twice, 1, 1) > 100);
}

// The syncs that the volume only pretends to do.
struct Omission {
  const char* of;
  std::string_view verb;
  std::string path;   // a part of it
  std::string after;  // the last name that a checkpoint's file got, if that matters

  [[nodiscard]] bool covers(const Volume::Operation& operation, const std::string& last_name) const {
    if (operation.verb != verb) return false;
    if (verb == "sync") return contains(operation.path, path);
    return after.empty() ? operation.path == path : last_name == cat(operation.path, '/', after);
  }
};

// Cuts the power soon after the first record has its name.
void cut_power_after_a_commit(std::uint64_t seed, std::uint32_t world_size, const Omission& omission) {
  Cluster cluster(seed, false);
  std::string last_name;
  std::uint64_t countdown = seed % 12;
  cluster.volume.intercept = [&](const Volume::Operation& operation) {
    if (last_name.ends_with("metadata.json") && countdown-- == 0) cluster.volume.cut_power();
    if ((operation.verb == "rename" || operation.verb == "link") &&
        operation.path.starts_with("checkpoints/"))
      last_name = operation.path;
    return omission.covers(operation, last_name) ? Volume::kPretend : 0;
  };
  cluster.start_job(world_size);
  cluster.save();
  check_after_a_power_cut(cluster, world_size);
}

TEST_CASE("Leaving out any one of the commit's syncs is found out") {
  const std::uint32_t world_size = GENERATE(1, 3);
  INFO(world_size << " ranks");
  std::vector<Omission> omissions{{"a pack", "sync", ".pack"},
                                  {"packs/", "syncdir", "packs"},
                                  {"checkpoints/", "syncdir", "checkpoints"},
                                  {"a manifest", "sync", "rank-0.manifest"},
                                  {"the record", "sync", "metadata.json"},
                                  {"the record's name", "syncdir", "", "metadata.json"}};
  if (world_size == 1) {
    omissions.push_back({"the manifest's name", "syncdir", "", "rank-0.manifest"});
  } else {
    omissions.push_back({"another rank's pack", "sync", ".r2."});
    omissions.push_back({"another rank's manifest", "sync", "rank-2.manifest"});
    omissions.push_back({"shared.manifest", "sync", "shared.manifest"});
    // This one sync covers the names of the ranks' manifests too.
    omissions.push_back({"shared.manifest's name", "syncdir", "", "shared.manifest"});
  }
  const auto search = [world_size](const Omission& omission, std::uint64_t seeds) {
    for (std::uint64_t seed = 0; seed < seeds; ++seed) cut_power_after_a_commit(seed, world_size, omission);
  };
  CHECK_NOTHROW(search({"nothing"}, 24));
  for (const Omission& omission : omissions) {
    INFO("without the sync of " << omission.of);
    CHECK_THROWS_AS(search(omission, 2000), Violation);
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

TEST_CASE("A rank that sleeps through its checkpoint's life spares the packs that a newer one shares") {
  Volume volume(0);
  const auto disk = volume.mount();
  RunFile::read_or_create(*disk, "run", {}, 0);
  Random random(1);
  const Value state = random_weights(random, 1024);
  FlatTree flat = flatten(state);
  const std::uint64_t size = place_arrays(flat, 0);
  const auto snapshot = [&](const CheckpointId& id, std::uint32_t rank, std::uint32_t world_size) {
    return DenseChunks({id, 1, rank, world_size, 0, size}, {flat.tree, flat.arrays, {}, "null"},
                       bytes_of(state.as_tensor()));
  };
  const CheckpointId older{1, 1};
  const CheckpointId newer{2, 1};
  Pacer pacer;
  std::vector<JointCommit> ranks;
  for (std::uint32_t rank = 0; rank < 2; ++rank) {
    const DenseChunks part = snapshot(older, rank, 2);
    ranks.emplace_back(disk, part.header()).offer(part, pacer);
    ranks.back().deliver(part, {Cause::demanded}, {}, pacer);
  }
  ranks[1].commit(pacer);

  Archive archive(disk);
  auto access = archive.lock(1);
  const Record& record = access.commit(snapshot(newer, 0, 1), Cause::demanded, false, {}, pacer).record;
  REQUIRE(pack_owner(record.packs.begin()->first) == older);
  access.remove({older});
  access.sweep(pacer);
  disk->make_directory(paths::checkpoint(older));  // as a late rank or a lagging listing leaves it
  REQUIRE(give_up(*disk, older));

  ranks[0].clean_up(ranks[0].read_state());
  CHECK(verify_run(*disk).whole == std::vector{newer});
}

// Returns the number of power cuts and kills.
std::uint64_t live_at_random(std::uint64_t seed, bool listings_lag) {
  Random random(seed);
  // Half of the histories are short of memory, on one node or both.
  const auto memory = [&] { return seed % 2 == 0 ? Memory::ample : static_cast<Memory>(random() % 3); };
  Cluster cluster(seed, listings_lag, {memory(), memory()});
  cluster.sleeps_per_kill = 200;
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
      cluster.start_job(1 + random() % 4);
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
    } else if (choice == 5) {
      cluster.import_state();
    } else if (choice == 6) {
      cluster.close_job(random() % 2 == 0 ? Closing::together : Closing::abandon);
    } else if (choice < 13) {
      cluster.capture(std::array{Cause::none, Cause::requested, Cause::scheduled}[random() % 3]);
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
