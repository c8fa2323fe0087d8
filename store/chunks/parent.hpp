#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "store/disk/disk.hpp"
#include "store/format/manifest.hpp"

namespace ckptd {

// The one checkpoint whose chunks a new checkpoint may share. Threads may share it.
class Parent {
 public:
  // Packs that hold mostly dead bytes are not shared, so that their live chunks move to new packs. If one
  // pack is damaged, none is shared.
  Parent(Disk& disk, Manifest manifest);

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
