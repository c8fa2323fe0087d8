#include "store/format/hash.hpp"

#include <xxhash.h>

#include <bit>

#include "common/state/simd.hpp"
#include "store/format/hash_kernels.hpp"

namespace ckptd {
namespace {

XXH128_hash_t xxh3_128(std::span<const std::byte> bytes) {
#ifdef __x86_64__
  const auto join = [](HashHalves halves) { return XXH128_hash_t{halves.low, halves.high}; };
  const simd::Vectors widest = simd::widest_vectors();
  if (widest == simd::Vectors::avx512) return join(hash_with_avx512(bytes.data(), bytes.size()));
  if (widest == simd::Vectors::avx2) return join(hash_with_avx2(bytes.data(), bytes.size()));
#endif
  return XXH3_128bits(bytes.data(), bytes.size());
}

}  // namespace

Hash hash_of(std::span<const std::byte> bytes) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, xxh3_128(bytes));
  return std::bit_cast<Hash>(canonical);
}

ChunkFacts examine(DType dtype, std::span<const std::byte> chunk) {
  return {hash_of(chunk), simd::has_nonfinite(dtype, chunk)};
}

std::string to_hex(const Hash& hash) {
  std::string text;
  for (const unsigned char byte : hash) {
    text += "0123456789abcdef"[byte >> 4];
    text += "0123456789abcdef"[byte & 15];
  }
  return text;
}

}  // namespace ckptd
