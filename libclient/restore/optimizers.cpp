#include "libclient/restore/optimizers.hpp"

#include <algorithm>
#include <unordered_map>

#include "common/os/fail.hpp"
#include "common/state/boxes.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/restore/hints.hpp"

namespace ckptd {
namespace {

using Kind = Value::Kind;

struct Parameter {
  Value key;
  std::size_t group;
  std::string name;  // empty when it is not known
};
using Parameters = std::vector<Parameter>;

// Empty unless the tree has the form of a PyTorch optimizer's state.
Parameters parameters_of(const Value& optimizer) {
  const Value* state = optimizer.find("state");
  const Value* groups = optimizer.find("param_groups");
  if (state == nullptr || !state->is(Kind::dict) || groups == nullptr || !groups->is(Kind::list)) return {};
  Parameters parameters;
  for (std::size_t group = 0; group < groups->as_list().size(); ++group) {
    const Value* keys = groups->as_list()[group].find("params");
    if (keys == nullptr || !keys->is(Kind::list)) return {};
    for (const Value& key : keys->as_list()) {
      if (!key.is(Kind::string) && !key.is(Kind::integer)) return {};
      parameters.push_back({key, group, key.is(Kind::string) ? key.as_string() : ""});
    }
  }
  const Value* names = optimizer.find(kParameterNames);
  if (names != nullptr && names->is(Kind::list) && names->as_list().size() == parameters.size()) {
    for (std::size_t i = 0; i < parameters.size(); ++i) parameters[i].name = value_text(names->as_list()[i]);
  }
  return parameters;
}

// A dict's values by their keys.
class Entries {
 public:
  explicit Entries(const Value* dict) {
    if (dict == nullptr || !dict->is(Kind::dict)) return;
    for (const auto& [key, value] : dict->as_dict()) values_.emplace(key_identity(key), &value);
  }
  [[nodiscard]] const Value* of(const Parameter& parameter) const {
    const auto found = values_.find(key_identity(parameter.key));
    return found == values_.end() ? nullptr : found->second;
  }

 private:
  std::unordered_map<std::string, const Value*> values_;
};

// The shape of the tensors in one parameter's state, as text. That is `wanted` if any has it, or none is
// there.
std::string shape_of_moments(const Value* entry, const std::string& wanted) {
  std::string shape = wanted;
  if (entry == nullptr || !entry->is(Kind::dict)) return shape;
  for (const auto& [key, value] : entry->as_dict()) {
    const auto pieces = tensor_pieces(value);
    if (pieces.empty() || value_text(key) == "step") continue;
    shape = format_shape(full_shape_of(pieces[0].as_tensor()));
    if (shape == wanted) break;
  }
  return shape;
}

class Aligner {
 public:
  Aligner(Value& saved, const Value& into, const ModelFindings& model)
      : saved_(saved),
        into_(into),
        model_(model),
        hint_(find_hint(into, kOptimizerHint)),
        had_(parameters_of(saved)),
        has_(parameters_of(into)),
        sources_(has_.size()) {}

  Alignment run() {
    if (had_.empty() || has_.empty()) return {};
    const bool by_name = !had_[0].name.empty() && !has_[0].name.empty() && (pair_by_name() || !is_renamed());
    if (by_name) {
      report_unpaired();
    } else if (hint_ != nullptr || had_[0].key.is(Kind::string)) {
      pair_by_position();
    } else {
      return {};
    }
    if (hint_ != nullptr) unpair_other_shapes();
    rekey(by_name);
    return std::move(alignment_);
  }

 private:
  [[nodiscard]] std::string hinted(std::string_view list, std::size_t position) const {
    if (hint_ == nullptr || position >= hint_->at(list).as_list().size()) return {};
    return hint_->at(list).as_list()[position].as_string();
  }

  // Whether each of the target's parameters has a counterpart.
  bool pair_by_name() {
    std::unordered_map<std::string_view, const Parameter*> by_name;
    for (const Parameter& parameter : had_) by_name.emplace(parameter.name, &parameter);
    for (std::size_t i = 0; i < has_.size(); ++i) {
      auto found = by_name.find(has_[i].name);
      if (found == by_name.end()) found = by_name.find(hinted("former_names", i));
      if (found == by_name.end() || found->second->group != has_[i].group) continue;
      sources_[i] = found->second;
      by_name.erase(found);
    }
    return std::ranges::count(sources_, nullptr) == 0;
  }

  // Whether these are the same parameters in the same order, some under new names.
  [[nodiscard]] bool is_renamed() const {
    // Among several ranks, a position says nothing of which stage a parameter is from.
    if (had_[0].key.is(Kind::string) || !model_.fits || had_.size() != has_.size()) return false;
    for (std::size_t i = 0; i < had_.size(); ++i) {
      if (sources_[i] == &had_[i]) continue;
      if (sources_[i] != nullptr || had_[i].group != has_[i].group) return false;
      if (hint_ != nullptr && callback_of(hint_->at("has_parameter"))(had_[i].name).as_bool()) return false;
    }
    return true;
  }

  void report_unpaired() {
    const std::unordered_set<const Parameter*> paired(sources_.begin(), sources_.end());
    for (const Parameter& parameter : had_) {
      if (!paired.contains(&parameter)) alignment_.left_over.push_back(parameter.name);
    }
    for (std::size_t i = 0; i < has_.size(); ++i) {
      if (sources_[i] != nullptr) continue;
      alignment_.differences.push_back(
          cat("has no parameter ", in_quotes(has_[i].name), " in that group in the checkpoint"));
    }
  }

  // In a group of another size, nothing says which parameters are the same. The planner reports the size.
  void pair_by_position() {
    const auto by_group = [](const Parameter& a, const Parameter& b) { return a.group < b.group; };
    for (auto own = has_.begin(); own != has_.end(); ++own) {
      const auto [had, had_end] = std::equal_range(had_.begin(), had_.end(), *own, by_group);
      const auto [has, has_end] = std::equal_range(has_.begin(), has_.end(), *own, by_group);
      sources_[own - has_.begin()] = had_end - had == has_end - has ? &had[own - has] : nullptr;
    }
  }

  void unpair_other_shapes() {
    const Entries recorded(saved_.find(kParameterShapes));
    const Entries state(hint_->at("is_elementwise").as_bool() ? saved_.find("state") : nullptr);
    for (std::size_t i = 0; i < has_.size(); ++i) {
      const std::string wanted = hinted("shapes", i);
      if (sources_[i] == nullptr || wanted.empty() || model_.resized.contains(has_[i].name)) continue;
      const Value* known = recorded.of(*sources_[i]);
      const std::string shape =
          known != nullptr ? value_text(*known) : shape_of_moments(state.of(*sources_[i]), wanted);
      if (shape == wanted) continue;
      alignment_.differences.push_back(
          cat("has state for parameter ", has_[i].name.empty() ? cat(i) : in_quotes(has_[i].name),
              " with the shape ", printable(shape), " in the checkpoint but ", wanted, " in the state"));
      sources_[i] = nullptr;
    }
  }

  void rekey(bool by_name) {
    List& groups = saved_["param_groups"].as_list();
    const List& own_groups = into_.at("param_groups").as_list();
    for (std::size_t group = 0; group < std::min(groups.size(), own_groups.size()); ++group) {
      List& keys = groups[group]["params"].as_list();
      const List& own_keys = own_groups[group].at("params").as_list();
      if (by_name || keys.size() == own_keys.size()) keys = own_keys;
    }
    std::unordered_map<std::string, const Value*> new_keys;
    for (std::size_t i = 0; i < has_.size(); ++i) {
      if (sources_[i] != nullptr) new_keys.emplace(key_identity(sources_[i]->key), &has_[i].key);
    }
    // An optimizer may also keep state under keys of its own.
    std::unordered_set<std::string> of_parameters;
    for (const Parameter& parameter : had_) of_parameters.insert(key_identity(parameter.key));
    Dict& state = saved_["state"].as_dict();
    for (auto& [key, value] : std::exchange(state, {})) {
      const std::string identity = key_identity(key);
      if (const auto found = new_keys.find(identity); found != new_keys.end()) {
        state.emplace_back(*found->second, std::move(value));
      } else if (!of_parameters.contains(identity)) {
        state.emplace_back(std::move(key), std::move(value));
      }
    }
    const Entries own_state(into_.find("state"));
    for (std::size_t i = 0; i < has_.size(); ++i) {
      const Value* own = sources_[i] == nullptr ? own_state.of(has_[i]) : nullptr;
      if (own != nullptr && own->tag() != tags::kLike)
        state.emplace_back(has_[i].key, tagged(tags::kSkipped, {}));
    }
  }

  Value& saved_;
  const Value& into_;
  const ModelFindings& model_;
  const Value* hint_;
  Parameters had_, has_;
  std::vector<const Parameter*> sources_;  // for each of `has_`, the one of `had_` whose state it gets
  Alignment alignment_;
};

}  // namespace

Alignment align_optimizer(Value& saved, const Value& into, const ModelFindings& model) {
  return Aligner(saved, into, model).run();
}

}  // namespace ckptd
