#include "libclient/capture/source_reader.hpp"

#include <cstring>

#include "libclient/cuda/release.hpp"

namespace ckptd {

std::shared_ptr<Scratch> Scratch::make(unsigned workers) {
  return {new Scratch(workers), [](Scratch* scratch) {
            scratch->pins_.any() ? cuda::release_later([scratch] { delete scratch; }) : delete scratch;
          }};
}

std::span<const std::byte> SourceReader::in_place(const ChunkPlace& place) const {
  const Tensor& source = *layout_.tree.sources[place.array];
  if (source.memory != Memory::host ||
      !Strided(source, layout_.description.arrays[place.array].order).contiguous())
    return {};
  return {static_cast<const std::byte*>(source.data) + place.offset, place.size_bytes};
}

int SourceReader::follow(std::size_t array) {
  if (const auto found = followed_.find(array); found != followed_.end()) return found->second;
  const int device = device_.follow(*layout_.tree.sources[array]);
  return followed_[array] = device;
}

void SourceReader::copy(const ChunkPlace& place, std::byte* to, cuda::Pins& pins) {
  const Tensor& source = *layout_.tree.sources[place.array];
  const Strided strided(source, layout_.description.arrays[place.array].order);
  const auto* from = static_cast<const std::byte*>(source.data);
  if (source.memory == Memory::cuda && strided.contiguous())
    return device_.download_now(follow(place.array), {to, place.size_bytes}, from + place.offset, &pins);
  if (source.memory == Memory::cuda) {
    if (staged_array_ != place.array) staged_ = download_extent(source, strided, timeout_s_);
    staged_array_ = place.array;
    from = staged_.data() - strided.lowest();
  }
  if (strided.contiguous()) {
    std::memcpy(to, from + place.offset, place.size_bytes);
  } else {
    strided.gather(from, place.offset, {to, place.size_bytes});
  }
}

}  // namespace ckptd
