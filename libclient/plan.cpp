#include "libclient/plan.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "common/tree.hpp"

namespace ckptd {
namespace {

using Kind = Value::Kind;

Value skipped() { return tagged(tags::kSkipped, {}); }
bool is_skipped(const Value& value) { return value.tag() == tags::kSkipped; }

bool holds_structure(const Value& value) {
  const std::string& tag = value.tag();
  if (value.is(Kind::tensor) || tag == tags::kOpen || tag == tags::kExact || tag == tags::kGraph) return true;
  if (value.is(Kind::list))
    return std::any_of(value.as_list().begin(), value.as_list().end(), holds_structure);
  return value.is(Kind::dict) && std::any_of(value.as_dict().begin(), value.as_dict().end(),
                                             [](const auto& entry) { return holds_structure(entry.second); });
}

std::string describe(const Value& value) {
  return value.is(Kind::tensor) ? value_text(value) : std::string(kind_name(value.kind()));
}

std::unordered_map<std::string, const Value*> index_of(const Dict& entries) {
  std::unordered_map<std::string, const Value*> index;
  for (const auto& [key, value] : entries) index.emplace(key_identity(key), &value);
  return index;
}

// The nodes that one graph has and the other lacks. Empty when either does not list its nodes.
std::vector<std::string> graph_changes(const Value& saved, const Value& current) {
  const auto lines = [](const Value& graph) {
    std::vector<std::string> out;
    if (const Value* nodes = graph.find("nodes"); nodes != nullptr && nodes->is(Kind::list)) {
      for (const Value& node : nodes->as_list()) out.push_back(value_text(node));
    }
    return out;
  };
  const auto before = lines(saved);
  const auto after = lines(current);
  std::vector<std::string> changes;
  if (before.empty() || after.empty() || before == after) return changes;
  const auto report = [&changes](const auto& these, const auto& others, const char* verb) {
    const std::set<std::string> known(others.begin(), others.end());
    for (const std::string& node : these) {
      if (!known.contains(node)) changes.push_back(cat(verb, printable(node)));
    }
  };
  report(before, after, "has lost the node ");
  report(after, before, "has the new node ");
  if (changes.empty()) changes.emplace_back("has its nodes in another order");
  return changes;
}

class Planner {
 public:
  Planner(const RestoreOptions& options, bool in_place) : options_(options), in_place_(in_place) {
    for (std::string key : options.keys) {
      while (key.ends_with('/')) key.pop_back();
      keys_.emplace_back(std::move(key), false);
    }
  }

  Plan run(const Description& description, const Value* into) {
    plan_.state = decode_tree(description);
    const bool blank =
        into != nullptr && into->tag().empty() && into->is(Kind::dict) && into->as_dict().empty();
    match(plan_.state, into, blank, true);
    for (const auto& [key, found] : keys_) {
      if (!found)
        fail(ErrorCode::not_found, "the checkpoint has nothing at ", in_quotes(key),
             ". `ckpt show` lists its paths");
    }
    // Tensors that must stay in place claim their memory before those that may be replaced.
    for (const bool open : {false, true}) {
      for (Wanted& wanted : wanted_) {
        if (wanted.target != nullptr && wanted.open == open) claim(wanted);
      }
    }
    if (options_.strict && !plan_.differences.empty()) throw StateMismatch(std::move(plan_.differences));
    if (options_.check) options_.check(plan_.state);
    for (const Wanted& wanted : wanted_) {
      if (wanted.target == nullptr) allocate(*wanted.node);
    }
    return std::move(plan_);
  }

 private:
  enum class Selection : std::uint8_t { none, part, all };
  struct Wanted {
    Value* node;
    const Tensor* target;
    bool open;
    std::string path;
  };

  // A prefix ends at a slash, or at a dot as within a module's keys.
  Selection selection(bool in_checkpoint) {
    if (keys_.empty()) return Selection::all;
    Selection result = Selection::none;
    for (auto& [key, found] : keys_) {
      const bool inside =
          key.empty() || (path_.starts_with(key) && (path_.size() == key.size() || path_[key.size()] == '/' ||
                                                     path_[key.size()] == '.'));
      found = found || (inside && in_checkpoint);
      if (inside) result = Selection::all;
      if (path_.empty() || key.starts_with(path_ + '/')) result = std::max(result, Selection::part);
    }
    return result;
  }

  template <class... Parts>
  void differ(const Parts&... how) {
    plan_.differences.push_back(cat(path_label(path_), " ", how...));
  }

  void match(Value& saved, const Value* into, bool open, bool root = false) {
    const Selection selected = selection(true);
    if (selected == Selection::none || (selected == Selection::part && !is_container(saved))) {
      saved = skipped();
      return;
    }
    bool strict = false;
    if (into != nullptr) {
      open = into->tag() == tags::kOpen || (open && into->tag() != tags::kExact);
      strict = !open && (holds_structure(*into) || (root && is_container(*into)));
      if (into->tag() == tags::kGraph) {
        const auto changes = graph_changes(saved, *into);
        for (const std::string& change : changes) differ(change);
        if (!changes.empty()) saved = skipped();
        open = true;
        strict = false;
      }
      if (!fits(saved, *into)) {
        if (strict) {
          differ("is ", describe(saved), " in the checkpoint but ", describe(*into), " in the state");
          saved = skipped();
        }
        into = nullptr;
      }
    }
    if (saved.is(Kind::tensor)) {
      wanted_.push_back(
          {&saved, into != nullptr ? &into->as_tensor() : nullptr, open, into != nullptr ? path_ : ""});
    } else if (saved.is(Kind::dict)) {
      match_dict(saved.as_dict(), into != nullptr ? into->as_dict() : kNoEntries, open, strict);
    } else if (saved.is(Kind::list)) {
      match_list(saved.as_list(), into != nullptr ? into->as_list() : kNoItems, open, strict);
    }
  }

  static bool fits(const Value& saved, const Value& into) {
    if (saved.kind() != into.kind()) return false;
    if (!saved.is(Kind::tensor)) return true;
    const Tensor& a = saved.as_tensor();
    const Tensor& b = into.as_tensor();
    return !placeholder_of(a).is_bytes && a.dtype == b.dtype && a.shape == b.shape;
  }

  // For a child that only the checkpoint has: whether to load it.
  bool takes_extra(const Value& key, const Value& child, bool strict) {
    const PathScope scope(path_, key);
    const Selection selected = selection(true);
    if (selected == Selection::none || (selected == Selection::part && !is_container(child))) return false;
    if (strict) {
      differ("is in the checkpoint but not in the state");
      for (auto& [prefix, found] : keys_) found = found || prefix.starts_with(path_ + '/');
    }
    return !strict;
  }

  // For a child that only the state has: whether it stays.
  bool keeps_extra(const Value& key, bool strict) {
    const PathScope scope(path_, key);
    const Selection selected = selection(false);
    if (strict && selected != Selection::none) differ("is in the state but not in the checkpoint");
    return strict || selected != Selection::all;
  }

  // Each container gets its final size before any child is visited, since `wanted_` points into it.
  void match_dict(Dict& saved, const Dict& into, bool open, bool strict) {
    auto unmatched = index_of(into);
    Dict kept;
    std::vector<const Value*> partners;
    for (auto& entry : saved) {
      auto partner =
          unmatched.empty() ? decltype(unmatched)::node_type() : unmatched.extract(key_identity(entry.first));
      if (partner.empty() && !takes_extra(entry.first, entry.second, strict)) continue;
      partners.push_back(partner.empty() ? nullptr : partner.mapped());
      kept.push_back(std::move(entry));
    }
    for (const auto& [key, value] : into) {
      if (!unmatched.empty() && unmatched.contains(key_identity(key)) && keeps_extra(key, strict))
        kept.emplace_back(key, skipped());
    }
    saved = std::move(kept);
    for (std::size_t i = 0; i < partners.size(); ++i) {
      const PathScope scope(path_, saved[i].first);
      match(saved[i].second, partners[i], open);
    }
  }

  void match_list(List& saved, const List& into, bool open, bool strict) {
    if (strict && saved.size() != into.size())
      differ("has ", saved.size(), " items in the checkpoint but ", into.size(), " in the state");
    const std::size_t count = strict ? std::min(saved.size(), into.size()) : saved.size();
    if (strict) saved.resize(into.size(), skipped());
    for (std::size_t i = 0; i < count; ++i) {
      const PathScope scope(path_, i);
      match(saved[i], i < into.size() ? &into[i] : nullptr, open);
      if (is_skipped(saved[i]) && (i >= into.size() || !in_place_)) saved[i] = {};
    }
  }

  void claim(Wanted& wanted) {
    const Tensor& target = *wanted.target;
    const Tensor& saved = wanted.node->as_tensor();
    const std::size_t array = placeholder_of(saved).array;
    if (!target.writable || overlaps_itself(target)) {
      wanted.target = nullptr;
      return;
    }
    if (target.size_bytes() > 0) {
      if (target.data == nullptr)
        fail(ErrorCode::invalid_argument, "cannot restore into ", path_label(wanted.path),
             ": the tensor has no data");
      const auto [earlier, added] = claimed_.try_emplace(&target, array, &wanted);
      if (added) plan_.fills.push_back({array, target});
      if (earlier->second.first != array && wanted.open) {
        wanted.target = nullptr;
        return;
      }
      if (earlier->second.first != array) {
        plan_.differences.push_back(cat(path_label(wanted.path), " is tied to ",
                                        path_label(earlier->second.second->path),
                                        " in the state but not in the checkpoint"));
        *wanted.node = skipped();
        return;
      }
    }
    settle(*wanted.node, target);
  }

  static void settle(Value& node, Tensor tensor) {
    tensor.requires_grad = node.as_tensor().requires_grad;
    node = tagged(node.tag(), std::move(tensor));
  }

  void allocate(Value& node) {
    const Tensor& saved = node.as_tensor();
    const auto [array, is_bytes] = placeholder_of(saved);
    if (is_bytes) {
      const std::size_t size = saved.size_bytes();
      Tensor view = Tensor::view(nullptr, saved.dtype, saved.shape);
      node = tagged(node.tag(), Bytes(size));
      view.data = node.as_bytes().data();
      plan_.fills.push_back({array, std::move(view)});
      return;
    }
    // Tied tensors stay tied, as far as one framework holds them.
    const auto [made, added] = allocated_.try_emplace({array, node.tag().substr(0, node.tag().find('.'))});
    Tensor& tensor = made->second;
    if (added) {
      tensor = options_.allocate ? options_.allocate(node) : Tensor::zeros(saved.dtype, saved.shape);
      if (!options_.allocate) {
        tensor.strides = saved.strides;
        tensor.device = saved.device;
      }
      if (tensor.dtype != saved.dtype || tensor.shape != saved.shape) {
        fail(ErrorCode::invalid_argument, "`allocate` was asked for ", value_text(node), " and made ",
             value_text(tensor));
      }
      plan_.fills.push_back({array, tensor});
    }
    settle(node, tensor);
  }

  inline static const Dict kNoEntries;
  inline static const List kNoItems;

  const RestoreOptions& options_;
  bool in_place_;
  std::vector<std::pair<std::string, bool>> keys_;  // with whether the checkpoint has it
  std::string path_;
  Plan plan_;
  std::vector<Wanted> wanted_;
  std::unordered_map<const Tensor*, std::pair<std::size_t, const Wanted*>, SameView, SameView> claimed_;
  std::map<std::pair<std::size_t, std::string>, Tensor> allocated_;
};

}  // namespace

Plan plan_restore(const Description& description, const Value* into, const RestoreOptions& options) {
  return Planner(options, into != nullptr).run(description, into);
}

void fill_skipped(Value& loaded, const Value& into) {
  if (is_skipped(loaded)) {
    loaded = into;
  } else if (loaded.is(Kind::dict) && into.is(Kind::dict)) {
    const auto index = index_of(into.as_dict());
    for (auto& [key, child] : loaded.as_dict()) {
      if (const auto found = index.find(key_identity(key)); found != index.end())
        fill_skipped(child, *found->second);
    }
  } else if (loaded.is(Kind::list) && into.is(Kind::list)) {
    for (std::size_t i = 0; i < std::min(loaded.as_list().size(), into.as_list().size()); ++i) {
      fill_skipped(loaded.as_list()[i], into.as_list()[i]);
    }
  }
}

}  // namespace ckptd
