#include "libclient/capture/layout.hpp"

#include <algorithm>

#include "common/state/json.hpp"
#include "libclient/cuda/driver.hpp"

namespace ckptd {

SlotLayout lay_out(FlatTree tree, const SaveOptions& options, const std::optional<DeviceMesh>& mesh,
                   SlotLoan* loan) {
  SlotLayout layout{std::move(tree)};
  layout.data_bytes = loan != nullptr ? loan->place(layout.tree) : place_arrays(layout.tree, 0);
  const bool has_metadata = !options.metadata.is(Value::Kind::none);
  layout.description = {std::move(layout.tree.tree), std::move(layout.tree.arrays), options.metrics,
                        has_metadata ? bounded_json(options.metadata, "metadata") : "null"};
  if (mesh) layout.description.mesh = {mesh->axis_names, mesh->axis_sizes};
  check_mesh(layout.description.mesh);
  layout.encoded = encode(layout.description);
  if (layout.encoded.size() + kLateMetricsBytes > limits::kDescriptionBytes) {
    fail(ErrorCode::invalid_argument, "the state's keys and shapes take more than ",
         format_bytes(limits::kDescriptionBytes));
  }
  return layout;
}

std::uint64_t estimate_slot_bytes(FlatTree tree) {
  const std::uint64_t data_bytes = place_arrays(tree, 0);
  return data_bytes + tree.tree.size() + encode(tree.arrays).size();
}

std::optional<int> first_device(const FlatTree& tree) {
  const auto found = std::find_if(tree.sources.begin(), tree.sources.end(), [](const Tensor* source) {
    return source->memory == Memory::cuda && source->size_bytes() > 0;
  });
  return found == tree.sources.end() ? std::nullopt : std::optional(cuda::device_of((*found)->data));
}

}  // namespace ckptd
