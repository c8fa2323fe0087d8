#pragma once

// Where the ranks of a node show each other the hashes of their replicas, at each save. Each has a seat,
// which only it writes. It does so again only after all ranks have agreed on that save.

#include <array>
#include <atomic>
#include <cstdint>
#include <span>

#include "common/os/shared_memory.hpp"
#include "common/state/chunks.hpp"

namespace ckptd {

struct alignas(kBlockBytes) Seat {
  // More ranks on one node compare in groups of this size.
  static constexpr std::size_t kMostSeats = 16;
  static constexpr std::size_t kMostEntries = 65'000;

  struct Entry {
    std::uint64_t key;  // of the array's name, dtype, shape and box
    Hash digest;        // of its bytes
  };

  std::atomic<std::uint64_t> saves;    // counts up once the rest is written
  std::atomic<std::uint64_t> is_gone;  // set by the daemon, so that nobody waits for this rank
  CheckpointId id;
  std::uint32_t abstains;  // it says nothing of what it holds
  std::uint32_t count;
  std::array<Entry, kMostEntries> entries;  // by key. Only the pages that are written take memory.
};

inline std::span<Seat> seats_of(const SharedMemory& board) {
  return {reinterpret_cast<Seat*>(board.bytes().data()), board.bytes().size() / sizeof(Seat)};
}

}  // namespace ckptd
