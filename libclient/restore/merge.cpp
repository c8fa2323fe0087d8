#include "libclient/restore/merge.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "common/state/boxes.hpp"
#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"

namespace ckptd {
namespace {

using Kind = Value::Kind;

// What one part has at the path in hand.
struct Node {
  std::uint32_t part;
  const Value* value;
};
using Nodes = std::vector<Node>;

template <class Test>
bool any_node(const Nodes& nodes, Test test) {
  return std::any_of(nodes.begin(), nodes.end(), [&test](const Node& node) { return test(*node.value); });
}

bool is_sharded(const Value& value) {
  const auto pieces = tensor_pieces(value);
  return !pieces.empty() && !pieces[0].as_tensor().full_shape.empty();
}

bool holds(const Value& value, bool (*test)(const Value&)) {
  if (test(value)) return true;
  if (value.is(Kind::list))
    return std::any_of(value.as_list().begin(), value.as_list().end(),
                       [test](const Value& item) { return holds(item, test); });
  return value.is(Kind::dict) && std::any_of(value.as_dict().begin(), value.as_dict().end(),
                                             [test](const auto& entry) { return holds(entry.second, test); });
}

bool is_list_of_names(const Value& value) {
  return value.is(Kind::list) && std::all_of(value.as_list().begin(), value.as_list().end(),
                                             [](const Value& item) { return item.is(Kind::string); });
}

class Merger {
 public:
  Merger(std::span<const Part> parts, const Viewer& viewer)
      : parts_(parts),
        viewer_(viewer),
        same_size_(viewer.world_size == parts[0].manifest.header.world_size),
        digests_(parts.size()) {}

  Merged run() {
    std::vector<Value> trees;
    trees.reserve(parts_.size());
    Nodes roots;
    for (const Part& part : parts_) {
      trees.push_back(decode_tree(part.manifest.description));
      roots.push_back({static_cast<std::uint32_t>(roots.size()), &trees.back()});
    }
    const auto& arrays = parts_[0].manifest.description.arrays;
    const bool plain = std::all_of(arrays.begin(), arrays.end(),
                                   [](const Array& array) { return array.full_shape.empty(); });
    if (parts_.size() == 1 && same_size_ && plain) {
      merged_.tree = std::move(trees[0]);
      for (std::uint32_t i = 0; i < arrays.size(); ++i) merged_.wholes.push_back({{{0, i}}});
    } else {
      merged_.tree = merge(roots, false);
    }
    return std::move(merged_);
  }

 private:
  [[nodiscard]] const Node* own(const Nodes& nodes) const {
    const auto found = std::find_if(nodes.begin(), nodes.end(), [this](const Node& node) {
      return same_size_ && parts_[node.part].manifest.header.rank == viewer_.rank;
    });
    return found == nodes.end() ? nullptr : &*found;
  }

  Value merge(const Nodes& nodes, bool in_optimizer) {
    if (!any_node(nodes, [](const Value& value) { return value.is_per_rank(); }))
      return content(nodes, in_optimizer);
    if (const Node* mine = own(nodes)) {
      Value value = content({*mine}, in_optimizer);
      value.set_per_rank(true);
      return value;
    }
    if (!same_size_) merged_.withheld.push_back(path_);
    return tagged(tags::kSkipped, {});
  }

  Value content(const Nodes& nodes, bool in_optimizer) {
    const Value& first = *nodes[0].value;
    in_optimizer = in_optimizer || first.tag().starts_with(tags::kOptimizer);
    const bool all_tensors =
        !any_node(nodes, [](const Value& value) { return tensor_pieces(value).empty(); });
    if (all_tensors && (nodes.size() == 1 || any_node(nodes, is_sharded))) return tensor(nodes);
    if (nodes.size() > 1 && !is_divisible(nodes, in_optimizer)) return content({choose(nodes)}, in_optimizer);
    if (first.is(Kind::dict)) return tagged(first.tag(), entries(nodes, in_optimizer));
    if (!first.is(Kind::list)) return first;
    List items;
    for (std::size_t i = 0; i < first.as_list().size(); ++i) {
      const PathScope scope(path_, i);
      Nodes children;
      for (const Node& node : nodes) children.push_back({node.part, &node.value->as_list()[i]});
      items.push_back(merge(children, in_optimizer));
    }
    return tagged(first.tag(), std::move(items));
  }

  // Whether the ranks' containers are pieces of one, rather than values that stand or fall whole.
  [[nodiscard]] bool is_divisible(const Nodes& nodes, bool in_optimizer) const {
    const Value& first = *nodes[0].value;
    const std::string& tag = first.tag();
    const bool unlike = any_node(nodes, [&first](const Value& value) {
      return value.kind() != first.kind() ||
             (value.is(Kind::list) && value.as_list().size() != first.as_list().size());
    });
    if (unlike || !is_container(first)) return false;
    if (tag.starts_with(tags::kOpaque) || tag == tags::kGenerator || tag == tags::kGraph)
      return any_node(nodes, [](const Value& value) { return holds(value, is_sharded); });
    return in_optimizer || (first.is(Kind::dict) && own(nodes) == nullptr) ||
           any_node(nodes, [](const Value& value) {
             return holds(value,
                          [](const Value& item) { return item.is(Kind::tensor) || item.is_per_rank(); });
           });
  }

  Node choose(const Nodes& nodes) {
    if (const Node* mine = own(nodes)) return *mine;
    if (!std::all_of(nodes.begin() + 1, nodes.end(),
                     [&](const Node& node) { return same(nodes[0], node); })) {
      merged_.substituted.push_back(path_);
      return nodes[0];
    }
    return *std::ranges::min_element(nodes, {},
                                     [this](const Node& node) { return parts_[node.part].distance; });
  }

  const Hash& digest(std::uint32_t part, std::size_t array) {
    if (digests_[part].empty()) digests_[part] = parts_[part].array_digests();
    return digests_[part][array];
  }

  bool same(const Node& a, const Node& b) {
    const Value& x = *a.value;
    const Value& y = *b.value;
    if (x.kind() != y.kind()) return false;
    if (x.is(Kind::tensor))
      return digest(a.part, placeholder_of(x.as_tensor()).array) ==
             digest(b.part, placeholder_of(y.as_tensor()).array);
    const auto alike = [&](const Value& p, const Value& q) { return same({a.part, &p}, {b.part, &q}); };
    if (x.is(Kind::list)) return std::ranges::equal(x.as_list(), y.as_list(), alike);
    if (!x.is(Kind::dict)) return key_identity(x) == key_identity(y);
    return std::ranges::equal(x.as_dict(), y.as_dict(), [&alike](const auto& p, const auto& q) {
      return alike(p.first, q.first) && alike(p.second, q.second);
    });
  }

  Dict entries(const Nodes& nodes, bool in_optimizer) {
    std::vector<std::pair<const Value*, Nodes>> children;
    std::unordered_map<std::string, std::size_t> positions;
    for (const Node& node : nodes) {
      for (const auto& [key, value] : node.value->as_dict()) {
        const auto [known, added] = positions.try_emplace(key_identity(key), children.size());
        if (added) children.emplace_back(&key, Nodes{});
        children[known->second].second.push_back({node.part, &value});
      }
    }
    const bool has_own = own(nodes) != nullptr;
    Dict merged;
    for (const auto& [key, values] : children) {
      const PathScope scope(path_, *key);
      if (has_own && own(values) == nullptr) merged_.foreign.insert(path_);
      const bool names = in_optimizer && key->is(Kind::string) && key->as_string() == "params" &&
                         !any_node(values, [](const Value& value) { return !is_list_of_names(value); });
      merged.emplace_back(*key, names ? all_names(values) : merge(values, in_optimizer));
    }
    return merged;
  }

  // Pipeline stages each have some of a group's parameters.
  static Value all_names(const Nodes& nodes) {
    List names;
    std::unordered_set<std::string_view> seen;
    for (const Node& node : nodes) {
      for (const Value& name : node.value->as_list()) {
        if (seen.insert(name.as_string()).second) names.push_back(name);
      }
    }
    return names;
  }

  std::size_t whole_of(const Nodes& nodes) {
    const Tensor& first = tensor_pieces(*nodes[0].value)[0].as_tensor();
    Whole whole;
    std::unordered_map<Hash, std::size_t, HashBits> replicas;  // their places among the holders
    for (const Node& node : nodes) {
      for (const Value& piece : tensor_pieces(*node.value)) {
        const Tensor& tensor = piece.as_tensor();
        const auto array = static_cast<std::uint32_t>(placeholder_of(tensor).array);
        whole.inconsistent = whole.inconsistent || tensor.dtype != first.dtype ||
                             full_shape_of(tensor) != full_shape_of(first);
        if (tensor.size_bytes() == 0) continue;
        const std::size_t next = whole.holders.size();
        const std::size_t place =
            nodes.size() == 1 ? next : replicas.try_emplace(digest(node.part, array), next).first->second;
        if (place == next) whole.holders.push_back({node.part, array});
        if (parts_[node.part].distance < parts_[whole.holders[place].part].distance)
          whole.holders[place] = {node.part, array};
      }
    }
    if (whole.holders.empty())
      whole.holders.push_back({nodes[0].part, static_cast<std::uint32_t>(placeholder_of(first).array)});
    std::vector<std::pair<std::uint32_t, std::uint32_t>> key;  // tied tensors have the same holders
    for (const auto& [part, array] : whole.holders) key.emplace_back(part, array);
    const auto [known, added] = wholes_.try_emplace(std::move(key), merged_.wholes.size());
    if (added) merged_.wholes.push_back(std::move(whole));
    return known->second;
  }

  Value tensor(const Nodes& nodes) {
    const Node* mine = own(nodes);
    const Value& shown = *(mine != nullptr ? mine : nodes.data())->value;
    const auto pieces = tensor_pieces(shown);
    const auto owner = std::make_shared<Placeholder>(
        Placeholder{whole_of(nodes), placeholder_of(pieces[0].as_tensor()).is_bytes});
    std::uint64_t volume = 0;
    List boxes;
    for (const Value& piece : pieces) {
      Tensor box = piece.as_tensor();
      box.owner = owner;
      volume += box_of(box).volume();
      boxes.push_back(tagged(piece.tag(), std::move(box)));
    }
    if (!is_sharded(shown)) return boxes[0];
    Tensor whole = boxes[0].as_tensor();
    whole.shape = std::exchange(whole.full_shape, {});
    whole.offset.clear();
    whole.strides.clear();
    if (mine == nullptr || !viewer_.keeps_boxes || volume >= box_of(whole).volume())
      return tagged(pieces[0].tag(), std::move(whole));
    return shown.is(Kind::tensor) ? boxes[0] : tagged(tags::kShards, std::move(boxes));
  }

  std::span<const Part> parts_;
  const Viewer& viewer_;
  bool same_size_;
  std::vector<std::vector<Hash>> digests_;
  std::map<std::vector<std::pair<std::uint32_t, std::uint32_t>>, std::size_t> wholes_;
  std::string path_;
  Merged merged_;
};

}  // namespace

Merged merge_parts(std::span<const Part> parts, const Viewer& viewer) { return Merger(parts, viewer).run(); }

}  // namespace ckptd
