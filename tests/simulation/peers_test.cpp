// Lost nodes, cut links, power cuts and kills under jobs that copy their snapshots to each other. See
// docs/guarantees.md for longer runs.

#include <iostream>

#include "tests/simulation/peer_cluster.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

using NodeFault = PeerCluster::Fault;
using Nodes = std::vector<std::size_t>;

void save_durably(PeerCluster& cluster) {
  cluster.capture(Cause::demanded);
  cluster.flush();
}

// Whatever has happened, the next job must resume as promised, and come to a tidy history with all its
// copies.
void check_recovers(PeerCluster& cluster, const Nodes& nodes) {
  cluster.intercept = nullptr;
  cluster.start_job(nodes);
  save_durably(cluster);
  cluster.check_has_all_copies();
  cluster.close_job(Closing::together);
  cluster.check_disks();
}

// Copying, committing and deleting, and then a restore from other nodes with the rebuilding of their copies.
void live_with_peers(PeerCluster& cluster, const Nodes& nodes) {
  cluster.start_job(nodes);
  for (int i = 0; i < 3; ++i) save_durably(cluster);
  cluster.capture(Cause::none);
  cluster.flush();
  cluster.capture(Cause::none);
  if (!cluster.has_job()) return;
  cluster.strike(NodeFault::lost_node, nodes[0]);
  cluster.start_job(nodes);
  cluster.flush();
  cluster.capture(Cause::none);
  cluster.close_job(Closing::together);
}

// CKPTD_PEER_STRIDE=1 tries every fault at every operation. Returns the number of operations.
std::uint64_t strike_at_every_operation(const PeerCluster::Setup& setup, const Nodes& nodes,
                                        std::uint64_t usual_stride) {
  const std::uint64_t stride = setting("CKPTD_PEER_STRIDE", usual_stride);
  std::uint64_t index = 0;
  for (bool reached = true; reached; index += stride) {
    const std::uint64_t position = index / PeerCluster::kFaultCount;
    const auto fault = static_cast<NodeFault>(index % PeerCluster::kFaultCount);
    INFO("fault " << static_cast<int>(fault) << " at operation " << position);
    PeerCluster cluster(setting("CKPTD_SEED", 0), setup);
    std::uint64_t count = 0;
    cluster.intercept = [&] { return count++ == position ? std::optional(fault) : std::nullopt; };
    REQUIRE_NOTHROW(live_with_peers(cluster, nodes));
    REQUIRE_NOTHROW(check_recovers(cluster, nodes));
    reached = count > position;
  }
  std::cout << index / stride << " faults among " << index / PeerCluster::kFaultCount << " operations\n";
  return index / PeerCluster::kFaultCount;
}

TEST_CASE("Nodes with disks of their own keep their promises through a fault at each operation") {
  CHECK(strike_at_every_operation({}, {0, 1, 2}, 401) > 1000);
}

TEST_CASE("Nodes that share a disk keep their promises through a fault at each operation") {
  const std::uint32_t copies = GENERATE(0, 1);
  CHECK(strike_at_every_operation({.shares_disk = true, .copies = copies}, {0, 1, 1}, 401) > 500);
}

Nodes random_layout(Random& random, const Nodes& before) {
  if (!before.empty() && random() % 3 != 0) return before;
  Nodes nodes(2 + random() % 3);
  const std::size_t first = random() % PeerCluster::kNodes;
  const std::size_t spread = random() % 8 == 0 ? 1 : 2 + random() % 3;
  for (std::size_t rank = 0; rank < nodes.size(); ++rank)
    nodes[rank] = (first + rank % spread) % PeerCluster::kNodes;
  return nodes;
}

struct Tally {
  std::uint64_t crashes = 0;
  std::uint64_t restores_from_peers = 0;
};

Tally live_among_faults(std::uint64_t seed, std::optional<std::uint32_t> copies) {
  Random random(seed);
  PeerCluster cluster(seed, {.shares_disk = random() % 3 == 0,
                             .copies = copies.value_or(1 + (random() % 4 == 0 ? 1 : 0)),
                             .slots = random() % 8 == 0 ? static_cast<std::uint32_t>(1 + random() % 2) : 3});
  const auto any_fault = [&random] { return static_cast<NodeFault>(random() % PeerCluster::kFaultCount); };
  std::uint64_t countdown = random() % 2000;
  cluster.intercept = [&]() -> std::optional<NodeFault> {
    if (countdown-- > 0) return std::nullopt;
    countdown = random() % std::array{10, 10, 40, 40, 200, 800}[random() % 6];
    return any_fault();
  };
  Nodes nodes;
  for (int action = 0; action < 150; ++action) {
    const std::uint64_t choice = random() % 20;
    if (!cluster.has_job()) {
      cluster.start_job(nodes = random_layout(random, nodes));
    } else if (choice < 2) {
      cluster.strike(any_fault(), nodes[random() % nodes.size()]);
    } else if (choice == 2) {
      cluster.go_back();
    } else if (choice == 3) {
      cluster.close_job(random() % 2 == 0 ? Closing::together : Closing::abandon);
    } else if (choice < 6) {
      cluster.idle(random() % 200);
    } else {
      cluster.capture(std::array{Cause::none, Cause::none, Cause::none, Cause::requested, Cause::scheduled,
                                 Cause::demanded}[random() % 6]);
      if (choice < 14) cluster.flush();
    }
  }
  const Tally tally{cluster.crashes(), cluster.restores_from_peers()};
  check_recovers(cluster, nodes);
  return tally;
}

void live_among_faults_until(std::uint64_t wanted_crashes, std::optional<std::uint32_t> copies) {
  Tally total;
  const std::uint64_t first = setting("CKPTD_SEED", 0);
  std::uint64_t seed = first;
  const std::uint64_t wanted = setting("CKPTD_CRASHES", wanted_crashes);
  for (; total.crashes < wanted || (total.restores_from_peers == 0 && seed < first + 20); ++seed) {
    INFO("replay with CKPTD_SEED=" << seed << " CKPTD_TRACE=1");
    Tally tally;
    REQUIRE_NOTHROW(tally = live_among_faults(seed, copies));
    total = {total.crashes + tally.crashes, total.restores_from_peers + tally.restores_from_peers};
  }
  std::cout << total.crashes << " simulated crashes in " << seed - first << " histories, with "
            << total.restores_from_peers << " restores from other nodes\n";
  CHECK(total.restores_from_peers > 0);
}

TEST_CASE("With peer copies, random histories of faults break no promise") {
  live_among_faults_until(400, {});
}

TEST_CASE("A data-parallel job without peer copies breaks none either") { live_among_faults_until(200, 0); }

}  // namespace
}  // namespace ckptd::test
