#pragma once

#include <memory>
#include <optional>
#include <string>

#include "libclient/capture/changes.hpp"
#include "libclient/capture/replicas.hpp"
#include "libclient/capture/source_reader.hpp"
#include "libclient/session/room.hpp"

namespace ckptd {

// What becomes of each chunk of a state. One that has a place before it has been given room is shared with
// the last snapshot, and a borrowed one is left to another rank. All others are copied.
struct CapturePlan {
  ChunkTable chunks;
  std::vector<std::uint64_t> keys;  // by array, where it needs one
  std::vector<bool> is_shared;      // by chunk
  std::uint64_t held_bytes = 0;
  std::uint64_t generation = 0;  // the room's, when it was made
  Replicas::Deal deal;
  bool has_broken_deal = false;  // a chunk that other ranks rely on changed before it was copied
  bool is_in_slot = false;       // its chunks lie in the slot itself, and not in the pool

  [[nodiscard]] bool copies(std::size_t chunk) const {
    return !is_shared[chunk] && !chunks.refs[chunk].is_borrowed();
  }
  // Has all of its own chunks copied after all. Returns whether that is a change.
  bool unshare();
  // Puts each array at its `slot_offset`.
  void place_in(Slot& slot, const SlotLayout& layout);
};

// Finds the chunks that a save need not copy, by hashing those that are likely to be among them.
class CapturePlanner {
 public:
  // `rank` is set in a job of several.
  CapturePlanner(Session& session, const Room& room, const protocol::ClientConfig& config,
                 std::optional<std::uint32_t> rank);

  // All chunks are to be copied.
  static CapturePlan plain(const SlotLayout& layout);
  // It reads only the tensors that the save has to wait for anyway.
  CapturePlan plan(const SlotLayout& layout, std::span<const Tensor> guarded, double device_timeout_s);
  // What the state will take, as far as is known without reading it.
  [[nodiscard]] protocol::Demand estimate(const SlotLayout& layout, std::uint64_t growth_bytes) const;
  // What it would take if all but its per-rank values were replicas. Empty for a rank that is alone on its
  // node.
  [[nodiscard]] std::optional<protocol::Demand> least(const SlotLayout& layout) const;

  // The plan has been given room, which may be that of the last snapshot.
  void on_placed() { changes_.forget_last(); }
  void on_captured(const SlotLayout& layout, const CapturePlan& plan);
  // Lets the next snapshot share the chunks of one that an earlier trainer left in the ring.
  void adopt_newest();
  // Frees the memory that it has registered with a GPU's driver.
  void release();

  // With several ranks.
  [[nodiscard]] std::optional<Replicas>& replicas() { return replicas_; }

 private:
  using Matches = std::vector<std::optional<Changes::Earlier>>;

  [[nodiscard]] std::vector<std::size_t> readable_arrays(const SlotLayout& layout,
                                                         std::span<const Tensor> guarded) const;
  void hash(const SlotLayout& layout, const std::vector<ChunkPlace>& places, const Matches& matches,
            double device_timeout_s, CapturePlan& plan);
  void share(const std::vector<ChunkPlace>& places, const Matches& matches, CapturePlan& plan) const;

  Session& session_;
  const Room& room_;
  const protocol::CaptureMode mode_;
  const unsigned threads_;
  Changes changes_;
  std::optional<Replicas> replicas_;
  std::shared_ptr<Scratch> scratch_;
};

}  // namespace ckptd
