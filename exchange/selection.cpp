#include "exchange/selection.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "common/os/fail.hpp"
#include "common/state/key_set.hpp"
#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"

namespace ckptd::exchange {
namespace {

using Kind = Value::Kind;

// The tensors within a graph or a sparse tensor mean nothing on their own.
bool is_open(const Value& node) {
  return is_container(node) && !node.tag().starts_with(tags::kOpaque) && node.tag() != tags::kGraph;
}

bool is_plain_tensor(const Value& node) {
  return node.is(Kind::tensor) && !placeholder_of(node.as_tensor()).is_bytes &&
         !node.tag().starts_with(tags::kOpaque);
}

std::string what_is(const Value& node) {
  if (node.tag() == tags::kSkipped) return "each rank's own";
  if (node.tag() == tags::kGraph) return "a graph";
  if (node.tag() == tags::kEngine) return "DeepSpeed's training state";
  if (node.tag().starts_with(tags::kOpaque)) return node.tag().substr(tags::kOpaque.size());
  return std::string(kind_name(node.is(Kind::tensor) ? Kind::bytes : node.kind()));
}

template <class Visit>
void for_each_child(const Value& node, Visit visit) {
  if (node.is(Kind::dict)) {
    for (const auto& [key, child] : node.as_dict()) visit(key, child);
  } else {
    for (std::size_t i = 0; i < node.as_list().size(); ++i) visit(Value(i), node.as_list()[i]);
  }
}

std::vector<std::string> model_keys(const Value& state) {
  if (const Value* model = state.find("model"); model != nullptr && is_open(*model)) return {"model"};
  std::vector<std::string> parts;
  if (!is_open(state)) return parts;
  for_each_child(state, [&parts](const Value& key, const Value& child) {
    if (is_open(child) && !value_text(key).ends_with("_extra_state")) parts.push_back(value_text(key));
  });
  if (parts.empty()) return parts;
  fail(ErrorCode::invalid_argument,
       "the state has no \"model\". Say which part is the model with --keys: ", join(parts, ", "),
       ", or / for all of it");
}

class Selector {
 public:
  Selector(std::span<const std::string> keys, bool as_model) : keys_(keys), as_model_(as_model) {}

  Selection run(const Merged& merged) {
    visit(merged.tree, "", true);
    keys_.require_all_found();
    if (out_.tensors.empty()) {
      fail(ErrorCode::not_found, "there is no tensor to export",
           withheld_ ? " but those of single ranks. Choose a rank with --from-rank"
                     : ". `ckpt show` lists the checkpoint's paths for --keys");
    }
    if (withheld_) out_.notes.emplace_back("--from-rank exports the values that are one rank's own");
    const std::set<std::string> substituted(merged.substituted.begin(), merged.substituted.end());
    std::vector<std::string> unlike;
    for (const Selected& tensor : out_.tensors) {
      if (substituted.contains(tensor.path)) unlike.push_back(tensor.path);
    }
    if (!unlike.empty()) {
      out_.notes.push_back(
          cat(path_label(unlike[0]), unlike.size() > 1 ? cat(" and ", unlike.size() - 1, " more") : "",
              " differed between the ranks, so the lowest rank's was taken. Choose with --from-rank"));
    }
    return std::move(out_);
  }

 private:
  // `above_names`: every key lies within this node, so that it is no part of any name.
  void visit(const Value& node, const std::string& name, bool above_names) {
    const bool withheld = node.tag() == tags::kSkipped;
    const bool leads_on = keys_.leads_to_key(path_);
    const bool inside = keys_.covers(path_) || (leads_on && withheld);
    keys_.note_found(path_);
    if (withheld) keys_.note_found_below(path_);
    const bool is_no_weight = as_model_ && node.tag() == tags::kEngine && !leads_on;
    if (is_open(node) && !is_no_weight && (inside || leads_on))
      return visit_children(node, name, above_names, inside);
    if (!inside) return;
    withheld_ = withheld_ || withheld;
    if (is_plain_tensor(node)) {
      out_.tensors.push_back({path_.empty() ? "tensor" : name, path_, node.as_tensor()});
    } else {
      out_.left_out.push_back({path_, what_is(node)});
    }
  }

  void visit_children(const Value& node, const std::string& name, bool above_names, bool inside) {
    const std::size_t tensors = out_.tensors.size();
    const std::size_t left_out = out_.left_out.size();
    if (above_names) out_.tag = node.tag();
    for_each_child(node, [&](const Value& key, const Value& child) {
      const PathScope scope(path_, key);
      visit(child, above_names ? value_text(key) : cat(name, as_model_ ? '.' : '/', value_text(key)),
            above_names && keys_.holds_all(path_));
    });
    // A subtree without tensors, such as a scheduler, is reported once, and not for each of its values.
    if (inside && out_.tensors.size() == tensors && out_.left_out.size() > left_out + 1) {
      out_.left_out.resize(left_out);
      out_.left_out.push_back({path_, what_is(node)});
    }
  }

  KeySet keys_;
  bool as_model_;
  std::string path_;
  bool withheld_ = false;
  Selection out_;
};

// torch.compile and activation checkpointing may wrap any submodule, and DDP the whole model.
void unwrap(Selection& selection) {
  auto& tensors = selection.tensors;
  for (const std::string wrapper :
       {"_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.", "module."}) {
    const bool anywhere = wrapper.starts_with('_');
    const auto starts = [&wrapper](const Selected& tensor) { return tensor.name.starts_with(wrapper); };
    if (!anywhere && !std::all_of(tensors.begin(), tensors.end(), starts)) continue;
    bool dropped = false;
    for (Selected& tensor : tensors) {
      for (std::size_t at = 0; (at = ('.' + tensor.name).find('.' + wrapper)) != std::string::npos;) {
        tensor.name.erase(at, wrapper.size());
        dropped = true;
        if (!anywhere) break;
      }
    }
    if (dropped)
      selection.notes.push_back(cat("the wrapper's ", in_quotes(wrapper), " was dropped from the names"));
  }
}

}  // namespace

Selection select_tensors(const Merged& merged, std::vector<std::string> keys, bool as_model) {
  if (as_model && keys.empty()) keys = model_keys(merged.tree);
  Selection selection = Selector(keys, as_model).run(merged);
  if (as_model) unwrap(selection);
  require_distinct_names(selection);
  return selection;
}

void require_distinct_names(const Selection& selection) {
  std::map<std::string_view, std::string_view> paths;
  for (const Selected& tensor : selection.tensors) {
    const auto [other, added] = paths.try_emplace(tensor.name, tensor.path);
    if (added) continue;
    fail(ErrorCode::invalid_argument, path_label(other->second), " and ", path_label(tensor.path),
         " would both be called ", path_label(tensor.name), ". Export them apart, with --keys");
  }
}

}  // namespace ckptd::exchange
