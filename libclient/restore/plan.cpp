#include "libclient/restore/plan.hpp"

#include <algorithm>
#include <deque>
#include <set>
#include <unordered_map>

#include "common/state/boxes.hpp"
#include "common/state/key_set.hpp"
#include "common/state/tree.hpp"
#include "libclient/restore/hints.hpp"
#include "libclient/restore/modules.hpp"
#include "libclient/restore/optimizers.hpp"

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
  const auto pieces = tensor_pieces(value);
  if (pieces.empty()) return std::string(kind_name(value.kind()));
  return cat(dtype_name(pieces[0].as_tensor().dtype), format_shape(full_shape_of(pieces[0].as_tensor())));
}

std::unordered_map<std::string, const Value*> index_of(const Dict& entries) {
  std::unordered_map<std::string, const Value*> index;
  for (const auto& [key, value] : entries) {
    if (!is_hint(key)) index.emplace(key_identity(key), &value);
  }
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

void replace_content(Value& node, Value content) {
  content.set_tag(node.tag());
  content.set_per_rank(node.is_per_rank());
  node = std::move(content);
}

void settle(Value& node, Tensor tensor) {
  tensor.requires_grad = node.as_tensor().requires_grad;
  replace_content(node, std::move(tensor));
}

bool fits(const Value& saved, const Value& into) {
  const auto have = tensor_pieces(saved);
  const auto want = tensor_pieces(into);
  if (have.empty() || want.empty()) return have.empty() && want.empty() && saved.kind() == into.kind();
  const Tensor& a = have[0].as_tensor();
  return !placeholder_of(a).is_bytes && std::ranges::all_of(want, [&a](const Value& piece) {
    return a.dtype == piece.as_tensor().dtype && full_shape_of(a) == full_shape_of(piece.as_tensor());
  });
}

// Whether a module's saved entries are those that it has, with the same dtypes and shapes.
bool has_same_entries(const Value& saved, const Value& into) {
  const auto index = index_of(into.as_dict());
  return index.size() == saved.as_dict().size() &&
         std::ranges::all_of(saved.as_dict(), [&index](const auto& entry) {
           const auto found = index.find(key_identity(entry.first));
           return found != index.end() &&
                  (tensor_pieces(*found->second).empty() || fits(entry.second, *found->second));
         });
}

// PyTorch's name for the device of a tensor that has a shape and no memory.
bool is_on_meta(const Tensor& tensor) { return tensor.device == "meta"; }

std::span<const Value> boxes_of(const Value& like) {
  return like.tag() == tags::kLike && like.is(Kind::list) ? like.as_list() : tensor_pieces(like);
}

// Has a saved tensor stand for the boxes that `like` has.
void cut(Value& saved, const Value& like) {
  const Value first = tensor_pieces(saved)[0];
  List boxes;
  for (const Value& piece : boxes_of(like)) {
    const Tensor& wanted = piece.as_tensor();
    Tensor box = first.as_tensor();
    if (box.shape != wanted.shape) box.strides.clear();
    box.shape = wanted.shape;
    box.full_shape = wanted.full_shape;
    box.offset = wanted.offset;
    if (like.tag() == tags::kLike && !is_on_meta(wanted)) box.device = wanted.device;
    boxes.push_back(tagged(first.tag(), std::move(box)));
  }
  const bool per_rank = saved.is_per_rank();
  saved = like.is(Kind::tensor) ? std::move(boxes[0]) : tagged(tags::kShards, std::move(boxes));
  saved.set_per_rank(per_rank);
}

class Planner {
 public:
  Planner(Plan& plan, const Assembly& saved, const RestoreOptions& options, bool in_place, bool among_ranks)
      : plan_(plan), saved_(saved), in_place_(in_place), among_ranks_(among_ranks), keys_(options.keys) {}

  void run(const Value* into) {
    const bool blank =
        into != nullptr && into->tag().empty() && into->is(Kind::dict) && into->as_dict().empty();
    match(plan_.state, into, blank, true);
    // Optimizers come last, since the modules show how to take the names of their parameters.
    model_.fits = plan_.differences.empty();
    for (; !optimizers_.empty(); optimizers_.pop_front()) match_optimizer(optimizers_.front());
    keys_.require_all_found();
    // Tensors that must stay in place claim their memory before those that may be replaced.
    for (const bool open : {false, true}) {
      for (Wanted& wanted : wanted_) {
        if (wanted.target != nullptr && wanted.open == open) claim(wanted);
      }
    }
    for (const Wanted& wanted : wanted_) {
      if (wanted.target == nullptr) plan_.new_tensors.push_back(wanted.node);
    }
  }

 private:
  enum class Selection : std::uint8_t { none, part, all };
  struct Wanted {
    Value* node;
    const Tensor* target;
    bool open;
    std::string path;
  };

  // A node and its counterpart, which are matched once the rest has been.
  struct Deferred {
    Value* saved;
    const Value* into;
    bool open;
    std::string path;
  };

  Selection selection(bool in_checkpoint) {
    if (in_checkpoint ? keys_.note_found(path_) : keys_.covers(path_)) return Selection::all;
    return keys_.leads_to_key(path_) ? Selection::part : Selection::none;
  }

  template <class... Parts>
  void differ(const Parts&... how) {
    plan_.differences.push_back(cat(path_label(path_), " ", how...));
  }

  void match(Value& saved, const Value* into, bool open, bool root = false) {
    const Selection selected = selection(true);
    if (is_skipped(saved) || selected == Selection::none ||
        (selected == Selection::part && !is_container(saved))) {
      saved = skipped();
      return;
    }
    if (into == nullptr) return match_content(saved, nullptr, open, root);
    if (into->tag() == tags::kLike) return match_like(saved, *into);
    if (saved.tag().starts_with(tags::kOptimizer) || find_hint(*into, kOptimizerHint) != nullptr)
      return optimizers_.push_back({&saved, into, open, path_});
    if (find_hint(*into, kModuleHint) != nullptr && saved.is(Kind::dict) && !has_same_entries(saved, *into))
      into = &as_its_loader_takes_it(saved, *into);
    match_content(saved, into, open, root);
  }

  void match_content(Value& saved, const Value* into, bool open, bool root) {
    bool strict = false;
    if (into != nullptr) {
      if (into->is_per_rank()) saved.set_per_rank(true);
      saved.set_replicated(into->is_replicated());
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
      } else if (needs_cut(saved, *into)) {
        cut(saved, *into);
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

  static bool needs_cut(const Value& saved, const Value& into) {
    if (tensor_pieces(saved).empty()) return false;
    if (!saved.is(Kind::tensor) || !into.is(Kind::tensor)) return true;
    return saved.as_tensor().shape != into.as_tensor().shape ||
           saved.as_tensor().offset != into.as_tensor().offset;
  }

  // The state of a parameter that has none yet is split as the parameter is.
  void match_like(Value& saved, const Value& like) {
    if (saved.is(Kind::dict)) {
      for (auto& [key, value] : saved.as_dict()) {
        const auto pieces = tensor_pieces(value);
        if (pieces.empty() || placeholder_of(pieces[0].as_tensor()).is_bytes) continue;
        const Shape& full_shape = full_shape_of(pieces[0].as_tensor());
        if (!full_shape.empty() && full_shape == full_shape_of(boxes_of(like)[0].as_tensor()))
          cut(value, like);
      }
    }
    match(saved, nullptr, true);
  }

  const Value& as_its_loader_takes_it(Value& saved, const Value& module) {
    auto [entries, keys] = ask_module(saved, module);
    for (const std::string& key : keys) {
      const PathScope scope(path_, key);
      std::string name = path_;
      std::ranges::replace(name, '/', '.');
      model_.resized.insert(std::move(name));
    }
    Value& adapted = adapted_modules_.emplace_back(tagged(module.tag(), std::move(entries)));
    adapted.set_per_rank(module.is_per_rank());
    return adapted;
  }

  void match_optimizer(const Deferred& optimizer) {
    path_ = optimizer.path;
    const Alignment alignment = align_optimizer(*optimizer.saved, *optimizer.into, model_);
    for (const std::string& name : alignment.left_over) {
      const PathScope scope(path_, name);
      note_extra({});
    }
    for (const std::string& difference : alignment.differences) differ(difference);
    match_content(*optimizer.saved, optimizer.into, optimizer.open, path_.empty());
  }

  void note_extra(const Value& child) {
    if (!among_ranks_) return differ("is in the checkpoint but not in the state");
    walk_tree(child, [this](const std::string& below, const Value& node) {
      const bool leaf = !is_container(node) || !tensor_pieces(node).empty();
      if (leaf && !is_skipped(node))
        plan_.unclaimed.push_back(below.empty() ? path_ : cat(path_, '/', below));
      return !leaf;
    });
  }

  // For a child that only the checkpoint has: whether to load it.
  bool takes_extra(const Value& key, const Value& child, bool strict) {
    const PathScope scope(path_, key);
    const Selection selected = selection(true);
    if (is_skipped(child) || selected == Selection::none ||
        (selected == Selection::part && !is_container(child)))
      return false;
    if (strict) {
      note_extra(child);
      keys_.note_found_below(path_);
    }
    // What is merely another rank's goes only to a state that asks for it.
    return !strict && !(in_place_ && saved_.merged.foreign.contains(path_));
  }

  // For a child that only the state has: whether it stays.
  bool keeps_extra(const Value& key, const Value& child, bool strict) {
    const PathScope scope(path_, key);
    const Selection selected = selection(false);
    if (strict && selected != Selection::none) differ("is in the state but not in the checkpoint");
    if (selected != Selection::none && holds_structure(child)) plan_.drops_tensors = true;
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
      if (!unmatched.empty() && value.tag() != tags::kLike && unmatched.contains(key_identity(key)) &&
          keeps_extra(key, value, strict))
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
    if (!target.writable || is_on_meta(target) || overlaps_itself(target)) {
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
      // Formats that know no ties store a tied weight twice.
      const bool has_digests = !saved_.parts()[0].in_memory;
      if (earlier->second.first != array &&
          !(has_digests && saved_.digest(earlier->second.first) == saved_.digest(array))) {
        plan_.differences.push_back(cat(path_label(wanted.path), " is tied to ",
                                        path_label(earlier->second.second->path),
                                        " in the state but not in the checkpoint"));
        *wanted.node = skipped();
        return;
      }
    }
    settle(*wanted.node, target);
  }

  inline static const Dict kNoEntries;
  inline static const List kNoItems;

  Plan& plan_;
  const Assembly& saved_;
  bool in_place_;
  bool among_ranks_;
  KeySet keys_;
  std::string path_;
  ModelFindings model_;
  std::deque<Value> adapted_modules_;
  std::deque<Deferred> optimizers_;
  std::vector<Wanted> wanted_;
  std::unordered_map<const Tensor*, std::pair<std::size_t, const Wanted*>, SameView, SameView> claimed_;
};

}  // namespace

std::unique_ptr<Plan> plan_restore(Assembly& saved, const Value* into, const RestoreOptions& options,
                                   bool among_ranks) {
  auto plan = std::make_unique<Plan>(Plan{std::move(saved.merged.tree)});
  Planner(*plan, saved, options, into != nullptr, among_ranks).run(into);
  return plan;
}

void use_own_devices(Plan& plan, bool or_current) {
  std::set<std::string> own;
  for (const Fill& fill : plan.fills) own.insert(fill.target.device);
  for (Value* node : plan.new_tensors) {
    Tensor tensor = node->as_tensor();
    std::string& device = tensor.device;
    const std::size_t colon = device.find(':');
    if (colon == std::string::npos || own.contains(device)) continue;
    const std::string kind = device.substr(0, colon + 1);
    if (const auto same_kind = own.lower_bound(kind);
        same_kind != own.end() && same_kind->starts_with(kind)) {
      device = *same_kind;
    } else if (or_current) {
      device.resize(colon);
    }
    replace_content(*node, std::move(tensor));
  }
}

void allocate_new_tensors(Plan& plan, const RestoreOptions& options) {
  std::map<std::tuple<std::size_t, Box, std::string>, Tensor> allocated;
  for (Value* place : std::exchange(plan.new_tensors, {})) {
    Value& node = *place;
    const Tensor& saved = node.as_tensor();
    const auto [array, is_bytes] = placeholder_of(saved);
    if (is_bytes) {
      Tensor view = Tensor::view(nullptr, saved.dtype, saved.shape);
      replace_content(node, Bytes(view.size_bytes()));
      view.data = node.as_bytes().data();
      plan.fills.push_back({array, std::move(view)});
      continue;
    }
    // Tied tensors stay tied, as far as one framework holds them.
    const auto [made, added] =
        allocated.try_emplace({array, box_of(saved), node.tag().substr(0, node.tag().find('.'))});
    Tensor& tensor = made->second;
    if (added) {
      tensor = options.allocate ? options.allocate(node) : Tensor::zeros(saved.dtype, saved.shape);
      if (!options.allocate) {
        tensor.strides = saved.strides;
        tensor.device = saved.device;
      }
      if (tensor.dtype != saved.dtype || tensor.shape != saved.shape)
        fail(ErrorCode::invalid_argument, "`allocate` was asked for ", value_text(node), " and made ",
             value_text(tensor));
      tensor.full_shape = saved.full_shape;
      tensor.offset = saved.offset;
      plan.fills.push_back({array, tensor});
    }
    settle(node, tensor);
  }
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
