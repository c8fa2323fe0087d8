#include "store/format/hash.hpp"

#include <bit>

#include "common/state/simd.hpp"

#ifdef CKPTD_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>
#else
#include <xxhash.h>
#endif

namespace ckptd {

Hash hash_of(std::span<const std::byte> bytes) {
  // The dispatcher chooses its code in its first call, without a lock.
  [[maybe_unused]] static const XXH128_hash_t kFirstCall =
      XXH3_128bits(std::array<char, 1024>{}.data(), 1024);
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, XXH3_128bits(bytes.data(), bytes.size()));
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
