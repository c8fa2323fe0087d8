#include "store/format/layout.hpp"

#include "common/state/boxes.hpp"
#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"
#include "store/format/shares.hpp"

namespace ckptd {

void add_to_layout(std::uint32_t rank, const Description& description, DistributedCheckpoint& checkpoint) {
  const auto& [axis_names, axis_sizes] = description.mesh;
  if (axis_sizes.size() > (checkpoint.mesh ? checkpoint.mesh->axis_sizes.size() : 0))
    checkpoint.mesh = DeviceMesh{axis_names, axis_sizes};
  walk_tree(decode_tree(description), [&](const std::string& path, const Value& node) {
    const auto pieces = tensor_pieces(node);
    for (const Value& piece : pieces) {
      const Tensor& tensor = piece.as_tensor();
      if (placeholder_of(tensor).is_bytes) continue;
      const auto [known, added] = checkpoint.tensors.try_emplace(path);
      if (added) known->second = {tensor.dtype, full_shape_of(tensor)};
      Box box = box_of(tensor);
      known->second.boxes.push_back({rank, std::move(box.offset), std::move(box.shape)});
    }
    return pieces.empty();
  });
}

void read_layout(Disk& disk, const Record& record, DistributedCheckpoint& checkpoint) {
  const auto parts = StoredParts::around(disk, record);
  if (!parts.is_complete()) fail(ErrorCode::not_found, parts.explain_gap(disk));
  for (std::uint32_t rank = 0; rank < record.size_of_job(); ++rank)
    add_to_layout(rank, parts.read(rank).description, checkpoint);
}

}  // namespace ckptd
