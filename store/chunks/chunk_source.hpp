#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "common/ipc/slot.hpp"
#include "store/format/manifest.hpp"

namespace ckptd {

// Where a writer gets one rank's snapshot: what it is, and its bytes a chunk at a time.
class ChunkSource {
 public:
  virtual ~ChunkSource() = default;

  [[nodiscard]] virtual const SnapshotHeader& header() const = 0;
  [[nodiscard]] virtual const Description& description() const = 0;
  // Returns the chunk's bytes. A source that has to copy them resizes `buffer` and returns that. Any other
  // memory must stay unchanged while the source lives, since the kernel writes straight from it.
  // Several threads call this at once, each with its own buffer, and may ask for a chunk more than once.
  virtual std::span<const std::byte> read(const ChunkPlace& place, std::vector<std::byte>& buffer) const = 0;
};

// A snapshot whose bytes lie side by side in memory, as in a slot. The snapshot must outlive it.
class SlotChunks final : public ChunkSource {
 public:
  explicit SlotChunks(const Snapshot& snapshot) : snapshot_(snapshot) {}

  [[nodiscard]] const SnapshotHeader& header() const override { return snapshot_.header; }
  [[nodiscard]] const Description& description() const override { return snapshot_.description; }
  std::span<const std::byte> read(const ChunkPlace& place,
                                  std::vector<std::byte>& /*buffer*/) const override {
    const Array& array = snapshot_.description.arrays[place.array];
    return snapshot_.data.subspan(array.slot_offset + place.offset, place.size_bytes);
  }

 private:
  const Snapshot& snapshot_;
};

}  // namespace ckptd
