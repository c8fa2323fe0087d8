#pragma once

#include "common/ipc/protocol.hpp"
#include "libclient/ranks/group.hpp"

namespace ckptd {

// Which ranks share a node, and which nodes keep each other's copies. Nodes are numbered along a circle, in
// which those of one host lie apart.
class Topology {
 public:
  struct Name {
    std::uint64_t node;
    std::uint64_t host;
  };
  // `names` is by rank.
  Topology(std::uint32_t rank, const std::vector<Name>& names);
  // All ranks call it together.
  static Topology gather(const Group& group, const protocol::Introduced& own);

  [[nodiscard]] std::uint32_t nodes() const { return nodes_.size(); }
  [[nodiscard]] std::uint32_t node_of(std::uint32_t rank) const { return node_of_[rank]; }
  [[nodiscard]] const std::vector<std::uint32_t>& ranks_of(std::uint32_t node) const {
    return nodes_[node].ranks;
  }
  // The rank's place among those of its node.
  [[nodiscard]] std::uint32_t index_of(std::uint32_t rank) const;
  [[nodiscard]] std::uint32_t own_node() const { return node_of(rank_); }
  [[nodiscard]] bool leads_node() const { return ranks_of(own_node())[0] == rank_; }
  // The rank on that node that looks after the `index`th of anything.
  [[nodiscard]] std::uint32_t rank_for(std::uint32_t node, std::uint32_t index) const {
    return ranks_of(node)[index % ranks_of(node).size()];
  }

  // The first `count` other nodes, in the order in which they are to keep this one's copies: along the
  // circle, but those of its own host last.
  [[nodiscard]] std::vector<std::uint32_t> partners_of(std::uint32_t node, std::uint32_t count) const;

  // If each node's copies go to `count` of its partners, after the first `skipped`.
  struct Partners {
    std::vector<std::uint32_t> keepers;  // the ranks that keep this one's snapshots
    std::vector<std::uint32_t> owners;   // the ranks whose snapshots this one keeps
  };
  [[nodiscard]] Partners partners(std::uint32_t count, std::uint32_t skipped = 0) const;

 private:
  struct Node {
    std::uint64_t host;
    std::vector<std::uint32_t> ranks;
  };

  std::uint32_t rank_;
  std::vector<Node> nodes_;
  std::vector<std::uint32_t> node_of_;
};

}  // namespace ckptd
