#include "store/chunks/parent.hpp"

#include <algorithm>
#include <set>

#include "store/format/files.hpp"
#include "store/format/history.hpp"

namespace ckptd {

Parent::Parent(Disk& disk, Manifest manifest) : manifest_(std::move(manifest)) {
  std::vector<std::uint64_t> live_bytes(manifest_.packs.size());
  std::set<std::pair<std::uint32_t, std::uint64_t>> counted;
  for (const Chunk& chunk : manifest_.chunks) {
    for_each_piece(chunk, [&](const Piece& piece) {
      if (counted.emplace(piece.pack, piece.offset).second) live_bytes[piece.pack] += piece.size_bytes;
    });
  }
  if (!manifest_.live_bytes.empty()) live_bytes = manifest_.live_bytes;
  // A restore stops at the first fault, so when one pack is marked damaged the others may be unchecked.
  const auto damaged = damaged_packs(disk);
  const bool suspect = std::any_of(manifest_.packs.begin(), manifest_.packs.end(), [&](const Pack& pack) {
    return damaged.contains(pack.name) || disk.size_of(paths::pack(pack.name)) != pack.size_bytes;
  });
  for (std::size_t i = 0; i < manifest_.packs.size(); ++i) {
    const Pack& pack = manifest_.packs[i];
    const bool fifth_dead = live_bytes[i] * 5 <= pack.payload_bytes * 4;
    avoided_.push_back(fifth_dead || suspect);
  }
  for (const Chunk& chunk : manifest_.chunks) {
    const Chunk*& known = by_hash_[chunk.piece.hash];
    if (known == nullptr || !usable(*known)) known = &chunk;
  }
  std::size_t first_chunk = 0;
  for (const Array& array : manifest_.description.arrays) {
    by_name_.try_emplace(array.name, Located{&array, first_chunk});
    first_chunk += round_up(array.size_bytes(), kChunkBytes) / kChunkBytes;
  }
}

const Chunk* Parent::with_hash(const Hash& hash) const {
  const auto found = by_hash_.find(hash);
  return found == by_hash_.end() ? nullptr : found->second;
}

const Chunk* Parent::at(const Array& array, std::uint64_t offset) const {
  const auto found = by_name_.find(array.name);
  if (found == by_name_.end()) return nullptr;
  const auto [other, first_chunk] = found->second;
  if (other->dtype != array.dtype || other->shape != array.shape || other->order != array.order ||
      other->offset != array.offset)
    return nullptr;
  return &manifest_.chunks[first_chunk + offset / kChunkBytes];
}

}  // namespace ckptd
