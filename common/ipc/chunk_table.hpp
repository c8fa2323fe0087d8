#pragma once

#include <optional>

#include "common/ipc/block.hpp"
#include "common/state/chunks.hpp"

namespace ckptd {

// Where one chunk of a snapshot lies. Plain data, since it also lives in shared memory.
struct ChunkRef {
  enum class Place : std::uint8_t {
    none,      // it is still to be given one
    block,     // `offset` bytes into the payload of the table's block number `block`
    borrowed,  // the same snapshot of rank `offset`, on this node, has a chunk with its hash
  };
  enum class Known : std::uint8_t { nothing, finite, nonfinite };

  std::uint64_t offset = 0;
  std::uint32_t size_bytes = 0;
  std::uint16_t block = 0;
  Place place = Place::none;
  Known known = Known::nothing;
  Hash hash{};  // unless nothing is known

  [[nodiscard]] bool is_borrowed() const { return place == Place::borrowed; }
  [[nodiscard]] std::optional<ChunkFacts> facts() const {
    return known == Known::nothing ? std::nullopt
                                   : std::optional(ChunkFacts{hash, known == Known::nonfinite});
  }
  void set_facts(const ChunkFacts& facts) {
    hash = facts.hash;
    known = facts.has_nonfinite ? Known::nonfinite : Known::finite;
  }
};

// A snapshot's chunks, in the order of `chunk_places`. For a streamed one, the cells of its window instead.
struct ChunkTable {
  std::vector<std::shared_ptr<Block>> blocks;
  std::vector<ChunkRef> refs;
  std::uint64_t changed_bytes = 0;  // that the snapshot before it could not provide

  [[nodiscard]] std::span<std::byte> bytes_of(std::size_t chunk) const {
    const ChunkRef& ref = refs[chunk];
    return blocks[ref.block]->payload().subspan(ref.offset, ref.size_bytes);
  }
  // The number of the block, which is added if it is new.
  std::uint16_t number_of(const std::shared_ptr<Block>& block);
  // Whether some of its chunks lie in a damaged segment.
  [[nodiscard]] bool is_damaged() const;
  // Of the chunks that are not borrowed.
  [[nodiscard]] std::uint64_t held_bytes() const;
  // The chunks from this one on that are of one array and lie side by side, up to `end`, as one range. It
  // moves `chunk` past them.
  std::span<std::byte> take_run(std::size_t& chunk, std::size_t end) const;
};

}  // namespace ckptd
