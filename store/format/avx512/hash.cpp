#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 warns of its own AVX-512 header
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "store/format/hash_kernels.hpp"

ckptd::HashHalves ckptd::hash_with_avx512(const void* data, std::size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(data, size);
  return {hash.low64, hash.high64};
}
