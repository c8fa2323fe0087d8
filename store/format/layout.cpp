#include "store/format/layout.hpp"

#include "common/state/boxes.hpp"
#include "common/state/dtype.hpp"
#include "common/state/json.hpp"
#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"
#include "store/format/record.hpp"

namespace ckptd {
namespace {

Shape shape_from(const Value& list) {
  Shape shape;
  for (const Value& size : list.as_list()) shape.push_back(static_cast<std::int64_t>(natural(size)));
  return shape;
}

List boxes_to_list(std::span<const std::int64_t> numbers) {
  List boxes;
  while (!numbers.empty()) {
    const auto dimensions = static_cast<std::size_t>(numbers[1]);
    boxes.emplace_back(List{numbers[0], list_of(numbers.subspan(2, dimensions)),
                            list_of(numbers.subspan(2 + dimensions, dimensions))});
    numbers = numbers.subspan(2 + 2 * dimensions);
  }
  return boxes;
}

}  // namespace

void LayoutBuilder::add(std::uint32_t rank, const Description& description) {
  if (description.mesh.axis_sizes.size() > mesh_.axis_sizes.size())
    mesh_ = {description.mesh.axis_names, description.mesh.axis_sizes};
  walk_tree(decode_tree(description), [&](const std::string& path, const Value& node) {
    const auto pieces = tensor_pieces(node);
    for (const Value& piece : pieces) {
      const Tensor& tensor = piece.as_tensor();
      if (placeholder_of(tensor).is_bytes) continue;
      const auto [known, added] = by_path_.try_emplace(path, entries_.size());
      if (added) entries_.push_back({path, tensor.dtype, full_shape_of(tensor)});
      auto& numbers = entries_[known->second].boxes;
      const Box box = box_of(tensor);
      numbers.insert(numbers.end(), {rank, static_cast<std::int64_t>(box.shape.size())});
      numbers.insert(numbers.end(), box.offset.begin(), box.offset.end());
      numbers.insert(numbers.end(), box.shape.begin(), box.shape.end());
    }
    return pieces.empty();
  });
}

Value LayoutBuilder::finish() {
  std::map<std::vector<std::int64_t>, std::size_t> known;
  List splits;
  List tensors;
  for (Entry& entry : entries_) {
    const auto [split, added] = known.try_emplace(std::move(entry.boxes), splits.size());
    if (added) splits.emplace_back(boxes_to_list(split->first));
    tensors.emplace_back(Dict{{"path", entry.path},
                              {"dtype", dtype_name(entry.dtype)},
                              {"full_shape", list_of(entry.full_shape)},
                              {"split", split->second}});
  }
  Value mesh;
  if (!mesh_.axis_sizes.empty())
    mesh = Dict{{"axis_names", list_of(mesh_.axis_names)}, {"axis_sizes", list_of(mesh_.axis_sizes)}};
  return Dict{{"mesh", std::move(mesh)}, {"splits", std::move(splits)}, {"tensors", std::move(tensors)}};
}

void read_layout(const Value& layout, DistributedCheckpoint& checkpoint) {
  try {
    if (const Value& mesh = layout.at("mesh"); !mesh.is(Value::Kind::none)) {
      checkpoint.mesh = DeviceMesh{{}, shape_from(mesh.at("axis_sizes"))};
      for (const Value& name : mesh.at("axis_names").as_list())
        checkpoint.mesh->axis_names.push_back(name.as_string());
    }
    std::vector<std::vector<ShardBox>> splits;
    for (const Value& split : layout.at("splits").as_list()) {
      splits.emplace_back();
      for (const Value& box : split.as_list()) {
        const List& fields = box.as_list();
        if (fields.size() != 3) fail(ErrorCode::corrupt, "a box has ", fields.size(), " fields");
        splits.back().push_back({static_cast<std::uint32_t>(natural(fields[0], UINT32_MAX)),
                                 shape_from(fields[1]), shape_from(fields[2])});
      }
    }
    for (const Value& tensor : layout.at("tensors").as_list()) {
      const std::uint64_t split = natural(tensor.at("split"));
      if (split >= splits.size()) fail(ErrorCode::corrupt, "a tensor names a split that is not listed");
      checkpoint.tensors[tensor.at("path").as_string()] = {
          dtype_named(tensor.at("dtype").as_string()), shape_from(tensor.at("full_shape")), splits[split]};
    }
  } catch (const Error& error) {
    fail(ErrorCode::corrupt, "the layout of ", in_quotes(checkpoint.directory.native()),
         " is malformed: ", error.what());
  }
}

}  // namespace ckptd
