#include <algorithm>
#include <set>

#include "cli/cli.hpp"
#include "cli/width.hpp"
#include "common/state/json.hpp"
#include "common/state/tree.hpp"
#include "exchange/batch.hpp"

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

Value describe_leaf(const std::string& path, const Value& node, const Assembly& assembly) {
  constexpr std::size_t kShown = 60;
  if (node.tag() == tags::kSkipped) return Dict{{"path", path}, {"value", "each rank has its own"}};
  if (!node.is(Kind::tensor)) {
    const std::string text = value_text(node);
    const std::string_view start = cut_to_width(text, kShown);
    return Dict{{"path", path}, {"value", cat(start, start.size() < text.size() ? "..." : "")}};
  }
  const Tensor& tensor = node.as_tensor();
  const auto [whole, is_bytes] = placeholder_of(tensor);
  Value leaf = Dict{{"path", path},
                    {"dtype", is_bytes ? "bytes" : dtype_name(tensor.dtype)},
                    {"shape", List(tensor.shape.begin(), tensor.shape.end())},
                    {"bytes", tensor.size_bytes()},
                    {"device", tensor.device},
                    {"requires_grad", tensor.requires_grad}};
  if (const std::string& name = assembly.array_of(whole).name; name != path) leaf["tied_to"] = name;
  if (const std::size_t boxes = assembly.merged.wholes[whole].holders.size(); boxes > 1)
    leaf["shards"] = boxes;
  return leaf;
}

List describe_tree(const Assembly& assembly) {
  const std::set<std::string> substituted(assembly.merged.substituted.begin(),
                                          assembly.merged.substituted.end());
  List leaves;
  walk_tree(assembly.merged.tree, [&](const std::string& path, const Value& node) {
    if (node.tag() == tags::kGraph) {
      leaves.emplace_back(
          Dict{{"path", path}, {"value", cat("a ", cell(node.at("format")), " graph: see --graph")}});
      return false;
    }
    if (!is_leaf(node)) return true;
    leaves.push_back(describe_leaf(path, node, assembly));
    const auto inner = substituted.lower_bound(path + '/');
    if (substituted.contains(path) || (inner != substituted.end() && inner->starts_with(path + '/')))
      leaves.back()["differs_by_rank"] = true;
    return false;
  });
  return leaves;
}

Value mesh_to_value(const Description::Mesh& mesh) {
  if (mesh.axis_names.empty()) return {};
  return Dict{{"axis_names", List(mesh.axis_names.begin(), mesh.axis_names.end())},
              {"axis_sizes", List(mesh.axis_sizes.begin(), mesh.axis_sizes.end())}};
}

std::string format_ranks(std::size_t ranks, const Description::Mesh& mesh) {
  std::vector<std::string> axes;
  for (std::size_t i = 0; i < mesh.axis_names.size(); ++i)
    axes.push_back(cat(mesh.axis_names[i], '=', mesh.axis_sizes[i]));
  return cat(ranks, axes.empty() ? "" : ", as the mesh " + join(axes, " "));
}

std::vector<std::string> leaf_row(const Value& leaf) {
  const std::string differs = leaf.find("differs_by_rank") != nullptr ? ", differs by rank" : "";
  if (const Value* value = leaf.find("value"))
    return {cell(leaf.at("path")), "", "", "", cell(*value) + differs};
  const Value* tie = leaf.find("tied_to");
  const Value* shards = leaf.find("shards");
  return {cell(leaf.at("path")), cell(leaf.at("dtype")), cell(leaf.at("shape")),
          format_bytes(natural(leaf.at("bytes"))),
          cat(tie != nullptr ? "tied to " + cell(*tie) : cell(leaf.at("device")),
              shards != nullptr ? cat(", in ", cell(*shards), " shards") : "", differs)};
}

}  // namespace

int show(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  const std::string name = arguments.checkpoints.empty() ? "latest" : arguments.checkpoints[0];
  const Record record = record_of(*disk, find_checkpoint(*disk, name));
  const Assembly assembly = exchange::open_whole(*disk, record);
  if (arguments.graph) return show_graph(assembly.merged.tree, arguments.json);

  List leaves = describe_tree(assembly);
  const std::size_t ranks = assembly.parts().size();
  const Description::Mesh& mesh = assembly.parts()[0].manifest.description.mesh;
  const CheckpointInfo info = record.info(disk->root(), read_marks(*disk, record.id));
  if (arguments.json) {
    print_json(Dict{{"info", info_to_value(info)},
                    {"ranks", ranks},
                    {"mesh", mesh_to_value(mesh)},
                    {"tree", std::move(leaves)}});
    return 0;
  }
  print_table(
      {{"checkpoint", cat(record.id.name(), " (step ", info.step, ", attempt ", info.attempt, ")",
                          info.healthy ? "" : ", unhealthy")},
       {"captured", format_time(info.time)},
       {"reason", cat(info.reason, ": ", info.detail)},
       {"ranks", format_ranks(ranks, mesh)},
       {"size", cat(format_bytes(info.raw_bytes), " raw, ", format_bytes(info.written_bytes), " written")},
       {"metrics", format_metrics(info.metrics)},
       {"metadata", info.metadata.is(Kind::none) ? "" : to_json(info.metadata)},
       {}});
  std::vector<std::vector<std::string>> rows{{"PATH", "DTYPE", "SHAPE", "SIZE", "VALUE OR DEVICE"}};
  for (const Value& leaf : leaves) rows.push_back(leaf_row(leaf));
  print_table(rows);
  return 0;
}

}  // namespace ckptd::cli
