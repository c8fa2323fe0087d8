#pragma once

#include <set>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "common/os/mutex.hpp"
#include "store/format/history.hpp"

namespace ckptd {

// A checkpoint refers to about this many older ones at most, not counting those that wrote much.
inline constexpr std::size_t kMostSmallBases = 10;

// The checkpoints whose chunks a child of `parent` writes again instead of referring to them. Without that, a
// state that gains a little at each save would need the packs of all its past, and its history would grow
// quadratically. It depends on the record alone, so that all ranks choose alike.
std::set<CheckpointId> bases_to_merge(const Record& parent);

// The one checkpoint whose chunks a new checkpoint may share. Threads may share it.
class ParentCheckpoint {
 public:
  explicit ParentCheckpoint(Record record) : record_(std::move(record)), merged_(bases_to_merge(record_)) {}

  [[nodiscard]] const Record& record() const { return record_; }
  [[nodiscard]] const std::set<CheckpointId>& merged() const { return merged_; }
  // Throws CorruptCheckpoint.
  [[nodiscard]] Manifest read_part(Disk& disk, std::uint32_t rank) const;

 private:
  Record record_;
  std::set<CheckpointId> merged_;
  mutable Mutex mutex_;
  mutable std::shared_ptr<const Lending> lending_ CKPTD_GUARDED_BY(mutex_);
};

// One rank's part of it. Threads may share it.
class Parent {
 public:
  // Packs that are to be merged, or hold many dead bytes, are not shared, so that their live chunks move to
  // new packs. If one pack is damaged, none is shared. Throws CorruptCheckpoint.
  Parent(Disk& disk, const ParentCheckpoint& checkpoint, std::uint32_t rank);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  // A chunk with these bytes, wherever it lies. Null when there is none.
  [[nodiscard]] const Chunk* with_hash(const Hash& hash) const;
  // The chunk at the same place in the array of the same name, type and shape. Null when there is none.
  [[nodiscard]] const Chunk* at(const Array& array, std::uint64_t offset) const;

  [[nodiscard]] bool usable(const Piece& piece) const { return !avoided_[piece.pack]; }
  [[nodiscard]] bool usable(const Chunk& chunk) const {
    return usable(chunk.piece) && (!chunk.base || usable(chunk.base->piece));
  }

 private:
  struct Located {
    const Array* array;
    std::size_t first_chunk;
  };
  Manifest manifest_;
  std::vector<bool> avoided_;
  std::unordered_map<Hash, const Chunk*, HashBits> by_hash_;
  std::unordered_map<std::string_view, Located> by_name_;
};

}  // namespace ckptd
