#include "libclient/restore/lenders.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "store/format/hash.hpp"

namespace ckptd {
namespace {

struct Lender {
  SlotView view;
  ChunkTable chunks;
};

std::optional<Lender> find_lender(Session& session, std::uint32_t rank, const SnapshotHeader& wanted) {
  RingView ring;
  ring.map(
      session.request(protocol::Borrow{rank}, cat("the daemon to hand over the ring of rank ", rank)).fds);
  for (const SlotView& view : ready_slots(ring.slots)) {
    const auto header = view.slot->header(view.state.sequence);
    if (!header || header->id != wanted.id || header->nonce != wanted.nonce || view.state.streamed) continue;
    try {
      return Lender{view, view.slot->table(ring.segments)};
    } catch (const CorruptCheckpoint&) {
      break;  // that rank reports it
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::vector<SlotView>> resolve_borrowed(Session& session, Snapshot& snapshot) {
  ChunkTable& own = snapshot.chunks;
  std::map<std::uint32_t, std::vector<ChunkRef*>> by_rank;
  for (ChunkRef& ref : own.refs) {
    if (ref.is_borrowed()) by_rank[static_cast<std::uint32_t>(ref.offset)].push_back(&ref);
  }
  std::vector<SlotView> slots;
  for (const auto& [rank, refs] : by_rank) {
    const auto lender = find_lender(session, rank, snapshot.header);
    if (!lender) return std::nullopt;
    std::unordered_map<Hash, const ChunkRef*, HashBits> held;
    for (const ChunkRef& ref : lender->chunks.refs) {
      if (!ref.is_borrowed() && ref.facts()) held.emplace(ref.hash, &ref);
    }
    for (ChunkRef* ref : refs) {
      const auto found = held.find(ref->hash);
      if (found == held.end() || found->second->size_bytes != ref->size_bytes) return std::nullopt;
      ref->place = ChunkRef::Place::block;
      ref->offset = found->second->offset;
      ref->block = own.number_of(lender->chunks.blocks[found->second->block]);
    }
    slots.push_back(lender->view);
  }
  return own.is_damaged() ? std::nullopt : std::optional(std::move(slots));
}

}  // namespace ckptd
