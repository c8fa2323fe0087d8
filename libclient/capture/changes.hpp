#pragma once

#include <optional>
#include <vector>

#include "libclient/capture/layout.hpp"

namespace ckptd {

// Remembers the last snapshot, and which of its arrays are mostly unchanged from save to save. Only those are
// worth hashing. It finds them by a few bytes of each chunk, which are a hint and no more.
class Changes {
 public:
  // An array of the state that is being saved, as the last snapshot had it.
  struct Earlier {
    std::size_t first_chunk;  // in `last()`
    bool is_steady;
  };

  static bool follows(const Array& array) { return array.size_bytes() >= kBlockBytes; }

  // By array. `keys` has the key of each that this follows.
  [[nodiscard]] std::vector<std::optional<Earlier>> match(const SlotLayout& layout,
                                                          const std::vector<std::uint64_t>& keys) const;
  [[nodiscard]] const ChunkTable& last() const { return last_; }
  // Its chunks may be overwritten from now on. What is known of the arrays stays.
  void forget_last() { last_.blocks.clear(); }
  [[nodiscard]] bool has_last() const { return !last_.blocks.empty(); }
  // Works out the facts of those chunks of the last snapshot that lack them. Threads may do different ones.
  ChunkFacts facts_of(std::size_t chunk, DType dtype);

  // Makes this snapshot the last.
  void on_captured(const std::vector<Array>& arrays, const std::vector<std::uint64_t>& keys,
                   const ChunkTable& chunks);
  // The same, for one that an earlier trainer left in the ring.
  void adopt(const Snapshot& snapshot);

 private:
  struct Track {
    std::uint64_t key;
    std::uint64_t size_bytes;
    std::size_t first_chunk;
    bool is_steady = false;
    // After the samples have misled, they are ignored for some saves, and for twice as many each time.
    std::uint8_t pause = 0;
    std::uint8_t last_pause = 0;
  };
  class Finder;

  void judge(Track& track, const Track& before, const ChunkTable& chunks,
             const std::vector<std::uint64_t>& samples) const;

  ChunkTable last_;
  std::vector<Track> tracks_;
  std::vector<std::uint64_t> samples_;  // by chunk
};

}  // namespace ckptd
