#pragma once

#include <memory>
#include <vector>

#include "common/ipc/protocol.hpp"
#include "common/ipc/slot.hpp"
#include "libclient/restore/merge.hpp"

namespace ckptd {

// The trainer has reused a snapshot's memory, so what was read of it is worthless.
class Overtaken : public Error {
 public:
  explicit Overtaken(const CheckpointId& id);
};

// One step in the rings of a node's ranks, seen from another process. The trainer may replace it at any time.
class LiveSnapshot {
 public:
  struct Rank {
    std::shared_ptr<Slot> slot;
    std::uint64_t sequence;
    Segments pool;
  };
  // Which tensors are compared where several ranks have them and the trainer has not hashed them. Those that
  // are not count as different.
  enum class Comparing : std::uint8_t { shards, all };

  LiveSnapshot(const protocol::Offer& offer, std::vector<Rank> ranks)
      : id_(offer.id), nonce_(offer.nonce), is_live_(offer.is_live), ranks_(std::move(ranks)) {}

  [[nodiscard]] const CheckpointId& id() const { return id_; }
  // Whether the run still has its attempt, and its checkpoint if it had one. The user may have removed them.
  [[nodiscard]] bool belongs_to(Disk& disk) const;
  // Throws Overtaken unless all that has been read so far was the snapshot's.
  void check() const;

  // For an Assembly. Each part's `read` ends with a `check`. Throws Overtaken or CorruptCheckpoint.
  [[nodiscard]] std::vector<Part> parts(Comparing comparing) const;
  // `nonfinite` has, for each part, the arrays in which a read has found a NaN or an infinity.
  [[nodiscard]] CheckpointInfo info(Disk& disk, const std::vector<Part>& parts,
                                    std::vector<std::vector<std::uint32_t>> nonfinite) const;

 private:
  [[nodiscard]] bool holds(const Rank& rank) const {
    return rank.slot->still_holds(rank.sequence, id_, nonce_);
  }
  [[nodiscard]] bool is_durable() const { return ranks_[0].slot->state().durable; }
  [[nodiscard]] std::vector<Snapshot> copy_descriptions() const;

  CheckpointId id_;
  std::uint64_t nonce_;
  bool is_live_;
  std::vector<Rank> ranks_;
};

}  // namespace ckptd
