#include "libclient/capture/layout.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "common/state/json.hpp"
#include "libclient/cuda/driver.hpp"
#include "store/format/hash.hpp"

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
  layout.places = chunk_places(layout.description.arrays);
  layout.first_chunks.resize(layout.description.arrays.size() + 1);
  for (const ChunkPlace& place : layout.places) ++layout.first_chunks[place.array + 1];
  std::partial_sum(layout.first_chunks.begin(), layout.first_chunks.end(), layout.first_chunks.begin());
  return layout;
}

std::uint64_t key_of(const Array& array) {
  std::uint64_t key = HashBits()(hash_of(array.name));
  const auto add = [&key](auto number) {
    key = (std::rotl(key, 23) ^ static_cast<std::uint64_t>(number)) * 0x9e3779b97f4a7c15;
  };
  add(array.dtype);
  for (const Shape* numbers : {&array.shape, &array.full_shape, &array.offset}) {
    add(numbers->size());
    std::ranges::for_each(*numbers, add);
  }
  std::ranges::for_each(array.order, add);
  return key;
}

std::optional<int> first_device(const FlatTree& tree) {
  const auto found = std::find_if(tree.sources.begin(), tree.sources.end(), [](const Tensor* source) {
    return source->memory == Memory::cuda && source->size_bytes() > 0;
  });
  return found == tree.sources.end() ? std::nullopt : std::optional(cuda::device_of((*found)->data));
}

}  // namespace ckptd
