#include "libclient/restore/optimizers.hpp"

#include <algorithm>
#include <unordered_map>

#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"

namespace ckptd {
namespace {

using Kind = Value::Kind;

struct Parameter {
  Value key;
  std::size_t group;
  std::string name;  // empty when it is not known
};

// Empty unless the tree has the form of a PyTorch optimizer's state.
std::vector<Parameter> parameters_of(const Value& optimizer) {
  const Value* state = optimizer.find("state");
  const Value* groups = optimizer.find("param_groups");
  if (state == nullptr || !state->is(Kind::dict) || groups == nullptr || !groups->is(Kind::list)) return {};
  std::vector<Parameter> parameters;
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

// Each pair is a saved parameter and the one that it becomes. All others are dropped.
void rekey(Value& saved, const std::vector<std::pair<const Parameter*, const Parameter*>>& pairs) {
  List& groups = saved["param_groups"].as_list();
  std::vector<List> keys(groups.size());
  std::unordered_map<std::string, const Value*> new_keys;
  for (const auto& [from, to] : pairs) {
    keys[from->group].push_back(to->key);
    new_keys.emplace(key_identity(from->key), &to->key);
  }
  for (std::size_t group = 0; group < groups.size(); ++group)
    groups[group]["params"] = std::move(keys[group]);
  Dict& state = saved["state"].as_dict();
  for (auto& [key, value] : std::exchange(state, {})) {
    if (const auto found = new_keys.find(key_identity(key)); found != new_keys.end())
      state.emplace_back(*found->second, std::move(value));
  }
}

}  // namespace

std::vector<std::string> align_optimizer(Value& saved, const Value& into, std::vector<std::string>& missing) {
  const auto had = parameters_of(saved);
  const auto has = parameters_of(into);
  if (had.empty() || has.empty()) return {};
  const bool keyed_by_name = had[0].key.is(Kind::string);
  std::unordered_map<std::string_view, const Parameter*> by_name;
  for (const Parameter& parameter : had) by_name.emplace(parameter.name, &parameter);

  std::vector<std::pair<const Parameter*, const Parameter*>> pairs;
  std::vector<std::string> unknown;
  for (const Parameter& parameter : has) {
    const auto found = by_name.find(parameter.name);
    if (parameter.name.empty() || found == by_name.end() || found->second->group != parameter.group) {
      unknown.push_back(parameter.name);
      continue;
    }
    pairs.emplace_back(found->second, &parameter);
    by_name.erase(found);
  }
  // Among several ranks, a position says nothing of which stage a parameter is from.
  if (unknown.empty() || (keyed_by_name && !has[0].name.empty())) {
    std::vector<std::string> left_over;
    for (const Parameter& parameter : had) {
      if (by_name.contains(parameter.name)) left_over.push_back(parameter.name);
    }
    missing = std::move(unknown);
    rekey(saved, pairs);
    return left_over;
  }
  if (keyed_by_name && had.size() == has.size()) {
    pairs.clear();
    for (std::size_t i = 0; i < had.size(); ++i) pairs.emplace_back(&had[i], &has[i]);
    rekey(saved, pairs);
  }
  return {};
}

}  // namespace ckptd
