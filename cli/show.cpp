#include <algorithm>

#include "cli/cli.hpp"
#include "common/json.hpp"
#include "common/tree.hpp"
#include "common/tree_codec.hpp"

namespace ckptd::cli {
namespace {

using Kind = Value::Kind;

int show_graph(const Value& tree, bool json) {
  List graphs;
  walk_tree(tree, [&](const std::string& path, const Value& node) {
    if (node.tag() != tags::kGraph) return true;
    graphs.emplace_back(Dict{{"path", path}, {"format", node.at("format")}, {"nodes", node.at("nodes")}});
    return false;
  });
  if (graphs.empty())
    fail(ErrorCode::not_found, "the checkpoint holds no graph. Put a ckptd.Graph in the state");
  if (json) {
    print_json(graphs);
    return 0;
  }
  for (const Value& graph : graphs) {
    const List& nodes = graph.at("nodes").as_list();
    print_line(cat(cell(graph.at("path")), ": ", cell(graph.at("format")), ", ", nodes.size(), " nodes"));
    for (const Value& node : nodes) print_line("  " + cell(node));
  }
  return 0;
}

// A list of scalars is one line, not one for each.
bool is_leaf(const Value& node) {
  if (node.is(Kind::dict)) return node.as_dict().empty();
  return !node.is(Kind::list) ||
         std::none_of(node.as_list().begin(), node.as_list().end(),
                      [](const Value& item) { return is_container(item) || item.is(Kind::tensor); });
}

Value describe_leaf(const std::string& path, const Value& node, const std::vector<Array>& arrays) {
  constexpr std::size_t kShown = 60;
  if (!node.is(Kind::tensor)) {
    const std::string text = value_text(node);
    return Dict{{"path", path}, {"value", text.size() > kShown ? text.substr(0, kShown) + "..." : text}};
  }
  const Tensor& tensor = node.as_tensor();
  const auto [array, is_bytes] = placeholder_of(tensor);
  Value leaf = Dict{{"path", path},
                    {"dtype", is_bytes ? "bytes" : dtype_name(tensor.dtype)},
                    {"shape", List(tensor.shape.begin(), tensor.shape.end())},
                    {"bytes", tensor.size_bytes()},
                    {"device", tensor.device},
                    {"requires_grad", tensor.requires_grad}};
  if (arrays[array].name != path) leaf["tied_to"] = arrays[array].name;
  return leaf;
}

}  // namespace

int show(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  const std::string name = arguments.checkpoints.empty() ? "latest" : arguments.checkpoints[0];
  const Record record = record_of(*disk, find_checkpoint(*disk, name, false));
  const Description description = read_manifest(*disk, record).description;
  const Value tree = decode_tree(description);
  if (arguments.graph) return show_graph(tree, arguments.json);

  List leaves;
  walk_tree(tree, [&](const std::string& path, const Value& node) {
    if (node.tag() == tags::kGraph) {
      leaves.emplace_back(
          Dict{{"path", path}, {"value", cat("a ", cell(node.at("format")), " graph: see --graph")}});
      return false;
    }
    if (is_leaf(node)) leaves.push_back(describe_leaf(path, node, description.arrays));
    return !is_leaf(node);
  });
  const CheckpointInfo info = record.info(disk->root(), read_marks(*disk, record.id));
  if (arguments.json) {
    print_json(Dict{{"info", info_to_value(info)}, {"tree", std::move(leaves)}});
    return 0;
  }
  print_table(
      {{"checkpoint", cat(record.id.name(), " (step ", info.step, ", attempt ", info.attempt, ")",
                          info.healthy ? "" : ", unhealthy")},
       {"captured", format_time(info.time)},
       {"reason", cat(info.reason, ": ", info.detail)},
       {"size", cat(format_bytes(info.raw_bytes), " raw, ", format_bytes(info.written_bytes), " written")},
       {"metrics", format_metrics(info.metrics)},
       {"metadata", info.metadata.is(Kind::none) ? "" : to_json(info.metadata)},
       {}});
  std::vector<std::vector<std::string>> rows{{"PATH", "DTYPE", "SHAPE", "SIZE", "VALUE OR DEVICE"}};
  for (const Value& leaf : leaves) {
    if (const Value* value = leaf.find("value")) {
      rows.push_back({cell(leaf.at("path")), "", "", "", cell(*value)});
      continue;
    }
    const Value* tie = leaf.find("tied_to");
    rows.push_back({cell(leaf.at("path")), cell(leaf.at("dtype")), cell(leaf.at("shape")),
                    format_bytes(natural(leaf.at("bytes"))),
                    tie != nullptr ? "tied to " + cell(*tie) : cell(leaf.at("device"))});
  }
  print_table(rows);
  return 0;
}

}  // namespace ckptd::cli
