#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>

#include "common/state/chunks.hpp"

namespace ckptd {

Hash hash_of(std::span<const std::byte> bytes);
inline Hash hash_of(std::string_view text) { return hash_of(std::as_bytes(std::span(text))); }
ChunkFacts examine(DType dtype, std::span<const std::byte> chunk);
std::string to_hex(const Hash& hash);

struct HashBits {
  std::size_t operator()(const Hash& hash) const {
    std::size_t bits = 0;
    std::memcpy(&bits, hash.data(), sizeof bits);
    return bits;
  }
};

using HashSet = std::unordered_set<Hash, HashBits>;

}  // namespace ckptd
