#include "common/state/chunks.hpp"

#include <algorithm>

namespace ckptd {

std::vector<ChunkPlace> chunk_places(const std::vector<Array>& arrays) {
  std::vector<ChunkPlace> places;
  places.reserve(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const std::uint64_t size = arrays[i].size_bytes();
    for (std::uint64_t offset = 0; offset < size; offset += kChunkBytes)
      places.push_back({i, offset, std::min<std::size_t>(kChunkBytes, size - offset), places.size()});
  }
  return places;
}

}  // namespace ckptd
