#pragma once

// The pieces of shared memory that make up a ring: its slots (slot.hpp), and the segments of its pool, in
// which the snapshots' chunks lie. Each starts with one page of header. docs/memory.md has the protocol.

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/os/limits.hpp"
#include "common/os/shared_memory.hpp"

namespace ckptd {

class Block : public std::enable_shared_from_this<Block> {
 public:
  static constexpr std::size_t kHeaderBytes = kBlockBytes;

  // Discarded pages read as zero, and so as `none`.
  enum class Kind : std::uint64_t {
    none = 0,
    slot = 0x32746f6c73706b63,     // "ckpslot2"
    segment = 0x316c6f6f70706b63,  // "ckppool1"
  };
  static Kind kind_of(const SharedMemory& memory);

  // How each header starts. The two low bits of `state` are zero once the block is retired.
  struct Prefix {
    std::atomic<std::uint64_t> state;
    Kind kind;
    std::uint64_t ring_key;
  };

  virtual ~Block() = default;

  [[nodiscard]] const SharedMemory& memory() const { return memory_; }
  // The same in every process.
  [[nodiscard]] std::uint64_t id() const { return memory_.inode(); }
  [[nodiscard]] std::span<std::byte> payload() const { return payload_; }
  [[nodiscard]] std::uint64_t capacity() const { return payload_.size(); }
  [[nodiscard]] bool belongs_to(std::uint64_t ring_key) const { return prefix().ring_key == ring_key; }
  [[nodiscard]] bool is_retired() const { return (prefix().state & 3) == 0; }

 protected:
  explicit Block(SharedMemory memory)
      : memory_(std::move(memory)), payload_(memory_.bytes().subspan(kHeaderBytes)) {}
  // Only its header's page is committed.
  static SharedMemory create_memory(Kind kind, std::uint64_t ring_key, std::uint64_t capacity_bytes);
  [[nodiscard]] Prefix& prefix() const { return *reinterpret_cast<Prefix*>(memory_.bytes().data()); }

 private:
  SharedMemory memory_;
  std::span<std::byte> payload_;
};

// A part of a ring's pool. Which of its bytes are in use follows from the slots' tables alone.
class Segment : public Block {
 public:
  static std::shared_ptr<Segment> create(std::uint64_t ring_key, std::uint64_t capacity_bytes);
  // Maps a segment that the other side sent.
  explicit Segment(SharedMemory memory) : Block(std::move(memory)) {}

  // Whether new chunks may be put there.
  [[nodiscard]] bool is_open() const { return prefix().state == kOpen; }
  // Whether it counts towards a pool of that size. One that does not is emptied and replaced, so that a pool
  // which keeps growing does not end up with ever more segments.
  [[nodiscard]] bool serves(std::uint64_t pool_bytes) const {
    return is_open() && capacity() >= least_bytes(pool_bytes);
  }
  static std::uint64_t least_bytes(std::uint64_t pool_bytes) { return pool_bytes / 96; }

  // For a segment that a device may yet write to. The snapshots that it holds stay.
  void spoil() {
    std::uint64_t open = kOpen;
    prefix().state.compare_exchange_strong(open, kSpoiled);
  }
  // For one in which a chunk has been overwritten. No snapshot that refers to it is read again.
  void condemn() { prefix().state = kDamaged; }
  [[nodiscard]] bool is_damaged() const { return prefix().state == kDamaged; }
  // Only when no snapshot refers to it. The daemon then frees its memory.
  void retire() { prefix().state = 0; }

 private:
  static constexpr std::uint64_t kOpen = 1;
  static constexpr std::uint64_t kSpoiled = 2;
  static constexpr std::uint64_t kDamaged = 3;
};

using Segments = std::vector<std::shared_ptr<Segment>>;

// The capacity of those that serve a pool of that size.
std::uint64_t serving_bytes(const Segments& segments, std::uint64_t pool_bytes);

template <class Blocks>
typename Blocks::value_type find_block(const Blocks& blocks, std::uint64_t id) {
  for (const auto& block : blocks) {
    if (block->id() == id) return block;
  }
  return nullptr;
}

}  // namespace ckptd
