#include "libclient/ranks/topology.hpp"

#include <algorithm>
#include <map>

namespace ckptd {

Topology::Topology(std::uint32_t rank, const std::vector<Name>& names) : rank_(rank), node_of_(names.size()) {
  std::map<std::uint64_t, std::size_t> numbers;
  std::map<std::uint64_t, std::size_t> nodes_of_host;
  std::vector<std::pair<std::size_t, Node>> found;  // each with how many of its host came before it
  for (std::uint32_t each = 0; each < names.size(); ++each) {
    const auto [number, is_new] = numbers.try_emplace(names[each].node, found.size());
    if (is_new) found.emplace_back(nodes_of_host[names[each].host]++, Node{names[each].host, {}});
    found[number->second].second.ranks.push_back(each);
  }
  std::ranges::stable_sort(found, {}, [](const auto& item) { return item.first; });
  for (auto& [turn, node] : found) {
    for (const std::uint32_t each : node.ranks) node_of_[each] = nodes_.size();
    nodes_.push_back(std::move(node));
  }
}

Topology Topology::gather(const Group& group, const protocol::Introduced& own) {
  const auto node = static_cast<std::int64_t>(own.node / 2);
  const Group::Values range = group.max({node, -node});
  std::vector<Name> names(group.size(), {own.node, own.host});
  if (range[0] == -range[1]) return {group.rank(), names};
  Group::Values all(2 * names.size());
  all[2 * std::size_t{group.rank()}] = node;
  all[2 * std::size_t{group.rank()} + 1] = static_cast<std::int64_t>(own.host / 2);
  all = group.max(std::move(all));
  for (std::size_t i = 0; i < names.size(); ++i)
    names[i] = {static_cast<std::uint64_t>(all[2 * i]), static_cast<std::uint64_t>(all[2 * i + 1])};
  return {group.rank(), names};
}

std::uint32_t Topology::index_of(std::uint32_t rank) const {
  const auto& ranks = ranks_of(node_of(rank));
  return static_cast<std::uint32_t>(std::ranges::lower_bound(ranks, rank) - ranks.begin());
}

std::vector<std::uint32_t> Topology::partners_of(std::uint32_t node, std::uint32_t count) const {
  std::vector<std::uint32_t> partners;
  for (const bool on_own_host : {false, true}) {
    for (std::uint32_t distance = 1; distance < nodes() && partners.size() < count; ++distance) {
      const std::uint32_t other = (node + distance) % nodes();
      if ((nodes_[other].host == nodes_[node].host) == on_own_host) partners.push_back(other);
    }
  }
  return partners;
}

Topology::Partners Topology::partners(std::uint32_t count, std::uint32_t skipped) const {
  Partners found;
  for (std::uint32_t node = 0; node < nodes(); ++node) {
    const auto others = partners_of(node, skipped + count);
    for (const std::uint32_t other : std::span(others).subspan(skipped)) {
      if (node == own_node()) found.keepers.push_back(rank_for(other, index_of(rank_)));
      for (std::uint32_t i = 0; other == own_node() && i < ranks_of(node).size(); ++i) {
        if (rank_for(other, i) == rank_) found.owners.push_back(ranks_of(node)[i]);
      }
    }
  }
  return found;
}

}  // namespace ckptd
