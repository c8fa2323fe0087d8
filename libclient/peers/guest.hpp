#pragma once

#include "libclient/peers/part_client.hpp"
#include "libclient/session/room.hpp"

namespace ckptd {

// What came of an offered snapshot. The last in this list that any keeper says counts for all.
struct CopyOutcome {
  enum class Kind : std::uint8_t {
    kept,
    missed,         // this time: a slot was busy, or was reused during the copy
    is_no_replica,  // the keeper's own state has too little of it
    failed,
  };
  Kind kind = Kind::kept;
  std::string why;  // for the user, if it failed or is kept on poor terms
  CKPTD_FIELDS(kind, why)

  void add(CopyOutcome other) {
    if (other.kind > kind || (other.kind == kind && why.empty())) *this = std::move(other);
  }
};

// The ring in which this node's daemon keeps the snapshots of one rank of another node. A snapshot there is
// tentative until all ranks have heard that all copies of its step have arrived. It is then the ring's floor.
class Guest {
 public:
  using Connect = std::function<std::unique_ptr<Session>()>;

  // It connects at its first use. With peers.copies at 0, it keeps only what the keeper's own state lacks.
  Guest(const PeerContext& context, std::uint32_t owner, Connect connect)
      : context_(context), owner_(owner), connect_(std::move(connect)) {}

  [[nodiscard]] std::uint32_t owner() const { return owner_; }
  [[nodiscard]] bool is_open() const { return session_ != nullptr; }
  Session& session();

  // `own` is the keeper's snapshot of the same step, whose chunks need not travel.
  CopyOutcome receive(const Contents& offer, const MemoryPart& own, bool waits_for_room, PartClient& client);
  // These two do nothing unless it has that step.
  void confirm(const CheckpointId& id);
  void owe(const CheckpointId& id, const Terms& terms);
  [[nodiscard]] CheckpointId floor() const;
  // The daemon frees the ring unless it `is_needed`.
  void close(bool is_needed);

 private:
  [[nodiscard]] bool is_sparing() const { return context_.config.copies == 0; }
  // Marks the chunks whose bytes it is not to hold.
  [[nodiscard]] ChunkTable plan(const Contents& offer, const std::vector<ChunkPlace>& places,
                                const ChunkIndex& own) const;
  // Has it share those that have not changed since the floor.
  void share_with_floor(ChunkTable& table);
  void fill(const Contents& offer, std::vector<ChunkPlace> places, const ChunkTable& table,
            const MemoryPart& own, const ChunkIndex& own_index, PartClient& client) const;

  const PeerContext& context_;
  std::uint32_t owner_;
  Connect connect_;
  std::unique_ptr<Session> session_;
  std::optional<Room> room_;
  std::uint64_t last_sequence_ = 0;
};

// The ring's snapshot of that step.
std::optional<SlotView> find_step(const Session& session, const CheckpointId& id);

}  // namespace ckptd
