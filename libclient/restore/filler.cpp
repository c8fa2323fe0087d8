#include "libclient/restore/filler.hpp"

#include <algorithm>

#include "common/state/simd.hpp"

namespace ckptd {

Filler::Filler(const std::vector<Array>& arrays, const std::vector<Fill>& fills)
    : arrays_(arrays), targets_(arrays.size()) {
  for (const auto& [array, tensor, window] : fills) {
    const Array& stored = arrays[array];
    Target target{&tensor, Strided(tensor, stored.order)};
    if (window) target.window.emplace(stored.dtype, stored.shape, stored.order, *window);
    const bool uploads = tensor.writable && tensor.memory == Memory::cuda;
    if (uploads && !target.strided.contiguous()) target.staged.resize(tensor.size_bytes());
    if (uploads && tensor.size_bytes() > 0) target.device = device_.follow(tensor);
    targets_[array].push_back(std::move(target));
  }
}

bool Filler::wants(const ChunkPlace& place) const {
  return std::ranges::any_of(targets_[place.array], [&place](const Target& target) {
    if (target.is_filled) return false;
    return !target.window || target.window->bytes_before(place.offset) <
                                 target.window->bytes_before(place.offset + place.size_bytes);
  });
}

ChunkRef::Known Filler::deliver(const ChunkPlace& place, std::span<const std::byte> chunk) {
  using Known = ChunkRef::Known;
  Known known = Known::nothing;
  std::vector<std::byte> scratch;
  for (Target& target : targets_[place.array]) {
    if (target.is_filled || !target.tensor->writable) continue;
    const std::uint64_t offset = target.window ? target.window->bytes_before(place.offset) : place.offset;
    const auto bytes = target.window ? target.window->cut(place.offset, chunk, scratch) : chunk;
    if (bytes.empty()) continue;
    auto* to = static_cast<std::byte*>(target.tensor->data);
    if (!target.staged.empty()) {
      copy_bytes(target.staged.data() + offset, bytes);
    } else if (target.tensor->memory == Memory::cuda) {
      device_.upload_now(target.device, to + offset, bytes);
    } else if (target.strided.contiguous()) {
      const bool has_nonfinite = copy_finding_nonfinite(to + offset, bytes, arrays_[place.array].dtype);
      if (bytes.size() == chunk.size()) known = has_nonfinite ? Known::nonfinite : Known::finite;
    } else {
      target.strided.scatter(to, offset, bytes);
    }
  }
  simd::stream_fence();
  return known;
}

std::vector<ChunkRef::Known> Filler::deliver_all(const ChunkTable& chunks, unsigned threads) {
  auto places = chunk_places(arrays_);
  for (std::size_t first = 0, end = 0; first < places.size(); first = end) {
    while (end < places.size() && places[end].array == places[first].array) ++end;
    for (Target& target : targets_[places[first].array]) {
      const Tensor& tensor = *target.tensor;
      target.is_filled =
          tensor.writable && tensor.memory == Memory::cuda && !target.window && target.staged.empty();
      for (std::size_t chunk = first; target.is_filled && chunk < end;) {
        std::byte* to = static_cast<std::byte*>(tensor.data) + places[chunk].offset;
        cuda::Pins& pins = pins_of(*chunks.blocks[chunks.refs[chunk].block]);
        device_.upload(target.device, to, chunks.take_run(chunk, end), &pins);
      }
    }
  }
  std::erase_if(places, [this](const ChunkPlace& place) { return !wants(place); });
  std::vector<ChunkRef::Known> seen(chunks.refs.size());
  for_each_in_parallel(places, chunks, threads, [&](const ChunkPlace& place, unsigned) {
    seen[place.index] = deliver(place, chunks.bytes_of(place.index));
  });
  return seen;
}

void Filler::finish() {
  device_.finish();
  // One at a time, since the gaps of one tensor may hold another.
  for (const auto& targets : targets_) {
    for (const auto& [tensor, strided, staged, window, is_filled, device] : targets) {
      if (staged.empty()) continue;
      auto extent = download_extent(*tensor, strided);
      strided.scatter(extent.data() - strided.lowest(), 0, staged);
      device_.upload_now(device, static_cast<std::byte*>(tensor->data) + strided.lowest(), extent);
    }
  }
  device_.finish();
}

}  // namespace ckptd
