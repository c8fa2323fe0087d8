#pragma once

// The pieces in which arrays are copied, compared and stored.

#include <array>
#include <cstdint>
#include <vector>

#include "common/state/description.hpp"

namespace ckptd {

// An array is cut into chunks of this size; its last may be shorter.
inline constexpr std::size_t kChunkBytes = kMiB;

// XXH3-128 in its canonical, big-endian form.
using Hash = std::array<char, 16>;

// Where a chunk lies in its array.
struct ChunkPlace {
  std::size_t array = 0;
  std::uint64_t offset = 0;
  std::size_t size_bytes = 0;
  std::size_t index = 0;  // among the chunks of all arrays
};

// The chunks of all arrays, in order.
std::vector<ChunkPlace> chunk_places(const std::vector<Array>& arrays);

// All that a manifest needs to know of a chunk's bytes, unless it has to store them.
struct ChunkFacts {
  Hash hash{};
  bool has_nonfinite = false;
};

}  // namespace ckptd
