#pragma once

// A slot holds one snapshot's description, and the table that says where in the pool its chunks lie. A slot
// that is lent out has the chunks themselves before those.
//
// One atomic word says who may touch a slot, and each change to it is a compare-and-swap:
//
//   trainer   empty or ready -> writing   unless it is held, owed or the floor
//   trainer   writing -> ready            publishes it under a new sequence number
//   either    sets `owed`                 the snapshot must reach the disk
//   daemon    sets and clears `held`      around its reads; it clears `owed` once the snapshot is durable
//   trainer   sets and clears `kept`, and clears `unsettled`, as it copies the snapshot to other nodes
//   daemon    empty or ready -> retired   before it frees the memory
//
// Neither side ever waits on the word, so either may die at any instruction.
//
// A follower only reads. It copies a snapshot that may be replaced meanwhile, and asks `still_holds`
// afterwards.

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "common/ipc/chunk_table.hpp"
#include "common/ipc/step_log.hpp"
#include "common/ipc/window.hpp"

namespace ckptd {

// Discarded pages read as zero, which must mean retired.
enum class Phase : std::uint8_t { retired = 0, empty = 1, writing = 2, ready = 3 };

struct SlotState {
  Phase phase = Phase::retired;
  bool held = false;
  bool owed = false;
  bool durable = false;
  bool protect = false;  // retention must keep its checkpoint
  bool urgent = false;   // its write goes before other runs'
  Cause cause = Cause::none;
  std::uint64_t sequence = 0;  // grows with each snapshot in the ring
  bool tentative = false;      // not known yet to be whole on all ranks
  bool streamed = false;       // its chunks are not in memory, but pass through a window
  bool kept = false;           // other nodes have copies of this step, or are getting them
  bool unsettled = false;      // if it goes to this node's own disk, the other nodes have yet to follow

  [[nodiscard]] bool ready() const { return phase == Phase::ready; }
  [[nodiscard]] bool holds(std::uint64_t snapshot) const { return ready() && sequence == snapshot; }
  [[nodiscard]] bool may_be_floor() const { return ready() && !tentative && (!streamed || durable); }
  [[nodiscard]] bool awaits_nodes() const { return ready() && unsettled && (owed || durable); }
  [[nodiscard]] bool busy() const {
    return phase == Phase::writing || (ready() && (held || owed)) || awaits_nodes();
  }
};

// A validated snapshot. Its chunks stay in the ring; the rest is a private copy.
struct Snapshot {
  SnapshotHeader header;
  Description description;
  ChunkTable chunks;
};

// The daemon sets it while followers copy a slot's snapshot. It is only a hint: the trainer reuses that slot
// last, but never waits or skips for it.
struct SlotLease {
  std::atomic<std::uint64_t> sequence;  // or 0
  // The same number, if the lease should outlast even a snapshot that an alarm may yet want to protect.
  std::atomic<std::uint64_t> firm_sequence;
};

class Slot : public Block {
 public:
  // Makes an empty slot for the ring that `ring_key` names. Its pages are not committed yet.
  static std::shared_ptr<Slot> create(std::uint64_t ring_key, std::uint64_t capacity_bytes);
  // Maps a slot that the other side sent.
  explicit Slot(SharedMemory memory) : Block(std::move(memory)) {}

  [[nodiscard]] SlotState state() const;
  bool exchange(const SlotState& expected, const SlotState& desired);

  // Retries `change(state)` until the swap succeeds, or until it returns false.
  template <class Change>
  bool update(Change change) {
    while (true) {
      const SlotState before = state();
      SlotState after = before;
      if (!change(after)) return false;
      if (exchange(before, after)) return true;
    }
  }

  // Marks snapshot `sequence` as owed, unless the disk already has it on terms at least as good.
  // Returns false when the slot no longer holds it.
  bool owe(std::uint64_t sequence, Cause cause, bool protect = false);

  // For the side that is writing. The description and the table go `offset` bytes into the payload.
  void describe(const SnapshotHeader& header, std::string_view description, const ChunkTable& chunks,
                std::uint64_t offset = 0);

  // Empty unless the slot held snapshot `sequence` throughout the read.
  [[nodiscard]] std::optional<SnapshotHeader> header(std::uint64_t sequence) const;
  // Both copy out first, and then check. They throw CorruptCheckpoint.
  [[nodiscard]] Snapshot snapshot(const Segments& pool);
  [[nodiscard]] ChunkTable table(const Segments& pool);
  [[nodiscard]] bool refers_to(const Segment& segment) const;

  // Whether all that has been read of that snapshot was read before the slot was reused. It writes nothing.
  [[nodiscard]] bool still_holds(std::uint64_t sequence, const CheckpointId& id, std::uint64_t nonce) const;

  [[nodiscard]] SlotLease& lease() const;

  // Of a streamed snapshot.
  [[nodiscard]] StreamWindow& window() const;
};

struct SlotView {
  std::shared_ptr<Slot> slot;
  SlotState state;

  [[nodiscard]] bool is_leased() const { return state.holds(slot->lease().sequence); }
  [[nodiscard]] bool is_firmly_leased() const {
    return is_leased() && state.holds(slot->lease().firm_sequence);
  }
};

// The slots that hold snapshots, oldest first.
std::vector<SlotView> ready_slots(std::span<const std::shared_ptr<Slot>> slots);

// The floor, which is the newest snapshot known to be whole on all ranks, and those after it.
std::vector<SlotView> floor_and_above(std::span<const std::shared_ptr<Slot>> slots);

// Hints and counters that both sides read without a round trip. Nothing's safety depends on them.
struct ControlPage {
  // Written by the daemon.
  std::atomic<std::uint64_t> progress;  // changes while work for this run advances
  std::atomic<std::uint64_t> wants_snapshot;
  std::atomic<std::uint64_t> write_us;  // of all its writes so far
  // Of the checkpoints that this rank has taken part in. No attempt is 0.
  std::atomic<std::uint64_t> checkpoints;
  std::atomic<std::uint64_t> raw_bytes;
  std::atomic<std::uint64_t> written_bytes;
  std::atomic<std::uint32_t> durable_attempt;
  std::atomic<std::int64_t> durable_step;
  // Written by the trainer.
  std::atomic<std::uint64_t> captures;
  std::atomic<std::uint64_t> skips;
  std::atomic<std::uint64_t> copied_bytes;  // by the last capture
  std::atomic<std::uint64_t> stall_us;
  std::atomic<std::int64_t> newest_step_seen;
  std::atomic<std::int64_t> skipped_below_step;  // no step below this is still to be captured
  std::atomic<std::uint64_t> peer_sent_bytes;
  // The newest snapshot of which other nodes or the remote have all that this node has. No attempt is 0.
  std::atomic<std::uint32_t> safe_attempt;
  std::atomic<std::int64_t> safe_step;
  std::atomic<std::uint64_t> log_version;  // odd while `log` is being changed
  StepLog log;
  // Set by the daemon while a follower waits for the next snapshot.
  std::atomic<std::uint64_t> is_awaited;

  // For a trainer that has just published a snapshot: whether the daemon wanted to hear of it.
  bool take_wishes() { return (wants_snapshot.exchange(0) | is_awaited.exchange(0)) != 0; }
};

inline ControlPage& control_page(const SharedMemory& memory) {
  return *reinterpret_cast<ControlPage*>(memory.bytes().data());
}

}  // namespace ckptd
