#pragma once

// XXH3-128 for wide vectors. Most builds of the xxHash library use only SSE2, so its header is compiled again
// for each of these. Their files must share no inline function with the rest, which runs on any processor.

#include <cstddef>
#include <cstdint>

namespace ckptd {

struct HashHalves {
  std::uint64_t low, high;
};

HashHalves hash_with_avx2(const void* data, std::size_t size);
HashHalves hash_with_avx512(const void* data, std::size_t size);

}  // namespace ckptd
