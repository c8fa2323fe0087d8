#pragma once

// How a snapshot that does not fit in memory gets to the daemon's writer.
//
// Its chunks are grouped into pieces of at most one chunk's size. The window has a few cells of that size,
// and piece p passes through cell p modulo their number. The daemon sets a cell's `asked`; the trainer copies
// that piece there, and then sets `filled` to the same value. So the trainer writes a cell only while the two
// differ, and the daemon reads it only while they are equal. Each request has a new ticket, or an answer to
// an earlier one for the same piece might pass for its own.

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "common/state/chunks.hpp"

namespace ckptd {

struct StreamWindow {
  static constexpr std::size_t kFewestCells = 2;
  static constexpr std::size_t kMostCells = 32;

  struct Cell {
    std::atomic<std::uint64_t> asked;  // 0 until the first request
    std::atomic<std::uint64_t> filled;
  };
  static std::uint64_t piece_of(std::uint64_t request) { return request & UINT32_MAX; }
  static std::uint64_t request_after(std::uint64_t last, std::uint64_t piece) {
    return ((last >> 32) + 1) << 32 | piece;
  }

  std::atomic<std::uint64_t> is_closed;  // the trainer fills no more cells. Either side may set it.
  std::array<Cell, kMostCells> cells;
};

// The first chunk of each piece, and then the number of chunks.
inline std::vector<std::size_t> cut_into_pieces(const std::vector<ChunkPlace>& places) {
  std::vector<std::size_t> starts;
  std::size_t used = kChunkBytes;
  for (const ChunkPlace& place : places) {
    if ((used += place.size_bytes) <= kChunkBytes) continue;
    starts.push_back(place.index);
    used = place.size_bytes;
  }
  starts.push_back(places.size());
  return starts;
}

}  // namespace ckptd
