#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "store/format/manifest.hpp"

namespace ckptd {

// The snapshot's bytes cannot be had any more, so no later write can succeed either.
class SnapshotLost : public Error {
 public:
  explicit SnapshotLost(const std::string& why) : Error(ErrorCode::not_found, why) {}
};

// Where a writer gets one rank's snapshot: what it is, and its bytes a chunk at a time.
class ChunkSource {
 public:
  virtual ~ChunkSource() = default;

  [[nodiscard]] virtual const SnapshotHeader& header() const = 0;
  [[nodiscard]] virtual const Description& description() const = 0;
  // Returns the chunk's bytes. A source that has to copy them resizes `buffer` and returns that. Any other
  // memory must stay unchanged while the source lives, since the kernel writes straight from it.
  // Several threads call this at once, each with its own buffer, and may ask for a chunk more than once.
  // It may throw SnapshotLost.
  virtual std::span<const std::byte> read(const ChunkPlace& place, std::vector<std::byte>& buffer) const = 0;

  // What is known without reading the chunk. `read` throws rather than give bytes that belie it.
  [[nodiscard]] virtual std::optional<ChunkFacts> facts(const ChunkPlace& /*place*/) const {
    return std::nullopt;
  }
  // Whether it has only the facts, since another rank has the bytes.
  [[nodiscard]] virtual bool lacks(const ChunkPlace& /*place*/) const { return false; }
};

}  // namespace ckptd
