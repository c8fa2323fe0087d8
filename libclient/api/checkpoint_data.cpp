#include "ckptd/checkpoint_data.hpp"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "common/state/description.hpp"
#include "common/state/dtype.hpp"
#include "common/state/json.hpp"
#include "common/state/tree.hpp"
#include "libclient/api/paths.hpp"
#include "libclient/restore/optimizers.hpp"
#include "store/format/files.hpp"
#include "store/format/history.hpp"

namespace ckptd {
namespace {

using Kind = Value::Kind;

constexpr const char* kDescriptionKey = "model_description";

// PyTorch keeps rates and step counts as numbers or as one-element tensors.
std::optional<double> number_in(const Value* value) {
  if (value == nullptr) return std::nullopt;
  if (value->is(Kind::real) || value->is(Kind::integer)) return value->as_real();
  if (!value->is(Kind::tensor)) return std::nullopt;
  const Tensor& tensor = value->as_tensor();
  if (tensor.memory != Memory::host || tensor.size_bytes() != dtype_size(tensor.dtype)) return std::nullopt;
  return lane_value(tensor.dtype, static_cast<const std::byte*>(tensor.data));
}

// Whether paths lead into it and back without loss.
bool has_plain_keys(const Value& node) {
  return node.is(Kind::dict) &&
         std::all_of(node.as_dict().begin(), node.as_dict().end(), [](const auto& entry) {
           const Value& key = entry.first;
           return key.is(Kind::string) && key.tag().empty() && !key.as_string().empty() &&
                  key.as_string().find('/') == std::string::npos;
         });
}

std::map<std::string, Value> to_map(const Value& dict) {
  std::map<std::string, Value> map;
  for (const auto& [key, value] : dict.as_dict()) map[value_text(key)] = value;
  return map;
}

bool is_optimizer(const Value& node) {
  const Value* state = node.find("state");
  const Value* groups = node.find("param_groups");
  std::size_t known_keys = 2;
  for (const std::string_view key : {kParameterNames, kParameterShapes})
    known_keys += node.find(key) != nullptr ? 1 : 0;
  return node.tag().starts_with(tags::kOptimizer) && state != nullptr && groups != nullptr &&
         node.as_dict().size() == known_keys && state->is(Kind::dict) && groups->is(Kind::list) &&
         !groups->as_list().empty() && has_plain_keys(groups->as_list()[0]) &&
         std::all_of(state->as_dict().begin(), state->as_dict().end(),
                     [](const auto& entry) { return has_plain_keys(entry.second); });
}

OptimizerState optimizer_from(const Value& node) {
  const List& groups = node.at("param_groups").as_list();
  OptimizerState optimizer{node.tag().substr(tags::kOptimizer.size()),
                           number_in(groups[0].find("lr")).value_or(0),
                           static_cast<std::int64_t>(number_in(groups[0].find("step_count")).value_or(0)),
                           to_map(groups[0]),
                           {},
                           List(groups.begin() + 1, groups.end())};
  optimizer.hyper_parameters.erase("lr");
  optimizer.hyper_parameters.erase("step_count");
  for (const auto& [key, state] : node.at("state").as_dict()) {
    optimizer.parameters.emplace_back(key, to_map(state));
    optimizer.step_count =
        std::max(optimizer.step_count, static_cast<std::int64_t>(number_in(state.find("step")).value_or(0)));
  }
  return optimizer;
}

Value optimizer_tree(const OptimizerState& optimizer) {
  Dict state;
  List keys;
  std::int64_t counted = 0;
  for (const auto& [key, values] : optimizer.parameters) {
    Value entry = Dict(values.begin(), values.end());
    if (entry.find("step") == nullptr && optimizer.step_count > 0) entry["step"] = optimizer.step_count;
    counted = std::max(counted, static_cast<std::int64_t>(number_in(entry.find("step")).value_or(0)));
    state.emplace_back(key, std::move(entry));
    keys.push_back(key);
  }
  Value first = Dict(optimizer.hyper_parameters.begin(), optimizer.hyper_parameters.end());
  first["lr"] = optimizer.learning_rate;
  if (counted != optimizer.step_count) first["step_count"] = optimizer.step_count;
  if (first.find("params") == nullptr) first["params"] = std::move(keys);
  List groups = optimizer.further_groups;
  groups.insert(groups.begin(), std::move(first));
  return tagged(cat(tags::kOptimizer, optimizer.type),
                Dict{{"state", std::move(state)}, {"param_groups", std::move(groups)}});
}

Graph graph_from(const std::string& path, const Value& node) {
  Graph graph{node.at("format").as_string(), node.at("bytes").as_bytes(), {}, path};
  for (const Value& line : node.at("nodes").as_list()) graph.nodes.push_back(line.as_string());
  return graph;
}

// A snapshot in memory has no record, and retention may have removed one since.
std::uint32_t format_version_of(const CheckpointInfo& info) {
  const auto id = CheckpointId::parse(info.path.filename().native());
  try {
    const auto record =
        id ? read_record(*open_disk(info.path.parent_path().parent_path()), *id) : std::nullopt;
    return record ? record->format_version : kFormatVersion;
  } catch (const Error&) {
    return kFormatVersion;
  }
}

CheckpointMetadata metadata_from(const CheckpointInfo& info) {
  CheckpointMetadata metadata{info.step,
                              metric_mean(info.metrics, "loss"),
                              {},
                              {},
                              info.time,
                              info.checksum,
                              format_version_of(info)};
  if (!info.metadata.is(Kind::dict)) return metadata;
  for (const auto& [key, value] : info.metadata.as_dict()) {
    std::string& text =
        value_text(key) == kDescriptionKey ? metadata.model_description : metadata.user[value_text(key)];
    text = value.is(Kind::string) ? value.as_string() : to_json(value);
  }
  return metadata;
}

// Makes dicts along paths. Its index keeps a dict of many tensors from taking quadratic time.
class TreeBuilder {
 public:
  // The path must outlive the builder.
  void put(std::string_view path, Value value) {
    check_path_depth(path);
    if (root_is_leaf_ || (path.empty() && !places_.empty())) refuse("");
    root_is_leaf_ = path.empty();
    Value* node = &root_;
    for (std::size_t begin = 0, end = 0; end < path.size(); begin = end + 1) {
      end = std::min(path.find('/', begin), path.size());
      const bool last = end == path.size();
      Dict& entries = node->as_dict();
      const auto [place, added] = places_.try_emplace(path.substr(0, end), Place{entries.size(), last});
      if (!added && (last || place->second.is_leaf)) refuse(place->first);
      if (added) entries.emplace_back(path.substr(begin, end - begin), Dict{});
      node = &entries[place->second.position].second;
    }
    *node = std::move(value);
  }
  Value take() { return std::move(root_); }

 private:
  struct Place {
    std::size_t position;  // in its parent
    bool is_leaf;
  };
  [[noreturn]] static void refuse(std::string_view path) {
    fail(ErrorCode::invalid_argument, "two parts of the checkpoint are both at ", path_label(path));
  }

  Value root_ = Dict{};
  bool root_is_leaf_ = false;
  std::unordered_map<std::string_view, Place> places_;
};

}  // namespace

CheckpointData CheckpointData::from(const Restored& restored) {
  CheckpointData data;
  data.metadata = metadata_from(restored.info);
  walk_tree(restored.state, [&data](const std::string& path, const Value& node) {
    if (node.tag() == tags::kGraph && !data.graph) {
      data.graph = graph_from(path, node);
    } else if (node.tag() == tags::kGenerator) {
      data.generators[path] = {node.at("type").as_string(),
                               std::bit_cast<std::uint64_t>(node.at("seed").as_int()),
                               node.at("state").as_bytes()};
    } else if (is_optimizer(node)) {
      data.optimizers[path] = optimizer_from(node);
    } else if (node.is(Kind::tensor)) {
      data.tensors[path] = node.as_tensor();
    } else if (node.is(Kind::bytes) && node.tag().empty()) {
      data.custom[path] = node.as_bytes();
    } else if (has_plain_keys(node) && (path.empty() || !node.as_dict().empty()) &&
               !node.tag().starts_with(tags::kOpaque)) {
      return true;
    } else {
      data.other[path] = node;
    }
    return false;
  });
  return data;
}

Value CheckpointData::tree() const {
  TreeBuilder builder;
  for (const auto& [path, tensor] : tensors) builder.put(path, tensor);
  for (const auto& [path, optimizer] : optimizers) builder.put(path, optimizer_tree(optimizer));
  for (const auto& [path, generator] : generators) {
    builder.put(path, tagged(tags::kGenerator, Dict{{"type", generator.type},
                                                    {"seed", std::bit_cast<std::int64_t>(generator.seed)},
                                                    {"state", generator.bytes}}));
  }
  for (const auto& [path, bytes] : custom) builder.put(path, bytes);
  for (const auto& [path, value] : other) builder.put(path, value);
  if (graph) {
    builder.put(graph->path,
                tagged(tags::kGraph, Dict{{"format", graph->format},
                                          {"bytes", graph->bytes},
                                          {"nodes", List(graph->nodes.begin(), graph->nodes.end())}}));
  }
  return builder.take();
}

Save CheckpointData::save(Checkpointer& checkpointer, bool persist) const {
  SaveOptions options{{}, Dict(metadata.user.begin(), metadata.user.end()), persist};
  if (metadata.loss) options.metrics["loss"] = *metadata.loss;
  if (!metadata.model_description.empty()) options.metadata[kDescriptionKey] = metadata.model_description;
  return checkpointer.save(metadata.step, tree(), options);
}

}  // namespace ckptd
