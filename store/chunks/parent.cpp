#include "store/chunks/parent.hpp"

#include <algorithm>
#include <map>

#include "store/format/files.hpp"

namespace ckptd {
namespace {

// Where one rank has written this much, a reference costs nothing beside the data. It also bounds what a
// merge adds to one write.
constexpr std::uint64_t kLargeBaseBytes = 64 * kMiB;

// The bytes of the packs that each small base wrote, smallest first.
std::vector<std::pair<std::uint64_t, CheckpointId>> small_bases(const Record& record) {
  std::map<CheckpointId, std::uint64_t> totals;
  std::set<CheckpointId> large;
  std::map<std::string_view, std::uint64_t> by_writer;  // a pack's name up to its rank
  for (const auto& [name, size_bytes] : record.packs) {
    const CheckpointId owner = pack_owner(name).value_or(record.id);
    totals[owner] += size_bytes;
    const auto writer = std::string_view(name).substr(0, name.find('.', name.find('.') + 1));
    if ((by_writer[writer] += size_bytes) >= kLargeBaseBytes) large.insert(owner);
  }
  std::vector<std::pair<std::uint64_t, CheckpointId>> bases;
  for (const auto& [owner, size_bytes] : totals) {
    if (!large.contains(owner)) bases.emplace_back(size_bytes, owner);
  }
  std::ranges::sort(bases);
  return bases;
}

}  // namespace

// Takes the smallest until few enough are left, and then each that is no larger than those before it
// together. So sizes come to rise steeply, and a chunk is written again only a few times.
std::set<CheckpointId> bases_to_merge(const Record& parent) {
  const auto bases = small_bases(parent);
  std::set<CheckpointId> merged;
  if (bases.size() <= kMostSmallBases) return merged;
  std::uint64_t merged_bytes = 0;
  for (const auto& [size_bytes, owner] : bases) {
    if (bases.size() - merged.size() < kMostSmallBases && size_bytes > merged_bytes) break;
    merged.insert(owner);
    merged_bytes += size_bytes;
  }
  return merged;
}

Manifest ParentCheckpoint::read_part(Disk& disk, std::uint32_t rank) const {
  Lock lock(mutex_);
  auto lending = lending_;
  lock.unlock();
  if (!lending) lending = read_lending(disk, record_);
  lock.lock();
  lending_ = lending;
  lock.unlock();
  return ManifestReader(disk, record_, std::move(lending)).read(rank);
}

Parent::Parent(Disk& disk, const ParentCheckpoint& checkpoint, std::uint32_t rank)
    : manifest_(checkpoint.read_part(disk, rank)) {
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
    const auto owner = pack_owner(pack.name);
    avoided_.push_back(fifth_dead || suspect || (owner && checkpoint.merged().contains(*owner)));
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
