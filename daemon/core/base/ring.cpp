#include "daemon/core/base/ring.hpp"

#include <algorithm>

#include "common/os/system.hpp"
#include "store/format/hash.hpp"

namespace ckptd {

std::optional<SlotView> Ring::newest() const {
  const auto views = snapshots();
  return views.empty() ? std::nullopt : std::optional(views.back());
}

std::optional<SnapshotHeader> Ring::newest_header() const {
  const auto view = newest();
  return view ? view->slot->header(view->state.sequence) : std::nullopt;
}

std::vector<Fd> Ring::descriptors() const {
  std::vector<Fd> fds;
  fds.reserve(slots_.size() + segments_.size());
  for (const auto& slot : slots_) fds.push_back(duplicate(slot->memory().fd()));
  for (const auto& segment : segments_) fds.push_back(duplicate(segment->memory().fd()));
  return fds;
}

std::uint64_t Ring::fingerprint() const {
  Encoder ids;
  for (const auto& slot : slots_) ids(slot->id());
  for (const auto& segment : segments_) ids(segment->id());
  return HashBits()(hash_of(ids.take()));
}

std::uint64_t Ring::resident_bytes() const {
  std::uint64_t total = 0;
  for (const auto& slot : slots_) total += slot->capacity();
  for (const auto& segment : segments_) total += segment->capacity();
  return total;
}

std::uint64_t Ring::cost(const protocol::Grant& grant) const {
  if (grant.slots == 0) return 0;
  std::uint64_t total = grant.slots * grant.slot_bytes;
  for (const auto& slot : slots_) total += std::max(slot->capacity(), grant.slot_bytes) - grant.slot_bytes;
  for (const auto& segment : segments_) total += segment->capacity();
  return total + grant.pool_bytes - std::min(grant.pool_bytes, serving_bytes(segments_, grant.pool_bytes));
}

void Ring::set_grant(protocol::Grant grant, const protocol::Demand& demand) {
  grant_ = std::move(grant);
  demand_ = demand;
  advance();
}

void Ring::adopt(std::vector<Fd> blocks) {
  const auto take = [this](auto& known, auto block, std::size_t most) {
    if (block->is_retired()) return false;
    if (!block->belongs_to(key_) || known.size() == most)
      fail(ErrorCode::invalid_argument, "a slot that was handed back does not belong to this run");
    known.push_back(std::move(block));
    return true;
  };
  for (Fd& fd : blocks) {
    const std::uint64_t id = inode_of(fd.get());
    if (find_block(slots_, id) || find_block(segments_, id)) continue;
    SharedMemory memory(std::move(fd));
    if (Block::kind_of(memory) == Block::Kind::segment) {
      take(segments_, std::make_shared<Segment>(std::move(memory)), limits::kSegments);
    } else if (take(slots_, std::make_shared<Slot>(std::move(memory)), limits::kSlots)) {
      // The last daemon no longer reads it. Whatever it was writing is still owed.
      slots_.back()->update([](SlotState& state) { return std::exchange(state.held, false); });
      slots_.back()->lease().sequence = 0;
      grant_.slot_bytes = std::max(grant_.slot_bytes, slots_.back()->capacity());
    }
  }
}

void Ring::discard(const std::shared_ptr<Block>& block) {
  strand_.push([block] { block->memory().discard_pages(); }, {});
}

void Ring::retire(const std::function<bool(const Slot&)>& unwanted, bool keep_newest) {
  bool any = false;
  for (std::size_t i = slots_.size(); i-- > 0;) {
    const auto slot = slots_[i];
    if (!unwanted(*slot)) continue;
    // The state is read before the floor. A snapshot published in between then fails the swap.
    const SlotState state = slot->state();
    const auto kept = keep_newest ? essential() : std::vector<SlotView>();
    const bool is_kept =
        std::any_of(kept.begin(), kept.end(), [&](const auto& view) { return view.slot == slot; });
    if (state.busy() || is_kept || (keep_newest && state.kept) || !slot->exchange(state, {})) continue;
    slots_.erase(slots_.begin() + static_cast<std::ptrdiff_t>(i));
    discard(slot);
    any = true;
  }
  if (any) changed_({});
}

// A trainer that has only lost its connection may still capture. It cannot while every slot is held, and
// afterwards it sees which segments are retired.
void Ring::retire_unused_segments() {
  std::vector<std::shared_ptr<Slot>> held;
  const bool holds_all = std::ranges::all_of(slots_, [&held](const auto& slot) {
    const SlotState state = slot->state();
    SlotState locked = state;
    locked.held = true;
    if (!state.ready() || !slot->exchange(state, locked)) return false;
    if (!state.held) held.push_back(slot);
    return true;
  });
  for (const auto& segment : segments_) {
    if (holds_all &&
        std::ranges::none_of(slots_, [&](const auto& slot) { return slot->refers_to(*segment); }))
      segment->retire();
  }
  for (const auto& slot : held)
    slot->update([](SlotState& state) { return std::exchange(state.held, false); });
}

void Ring::free_retired_segments() {
  const auto freed = std::erase_if(segments_, [this](const auto& segment) {
    if (!segment->is_retired()) return false;
    discard(segment);
    return true;
  });
  if (freed > 0) changed_({});
}

void Ring::advance() {
  free_retired_segments();
  if (grant_.slots == 0) return;
  retire([this](const Slot& slot) { return slot.capacity() != grant_.slot_bytes; }, true);
  retire([this](const Slot& slot) { return slots_.size() > grant_.slots || slot.is_retired(); }, true);
  if (!making_) make_next();
}

// A slot comes once the pool has room for its snapshot.
void Ring::make_next() {
  const std::uint64_t pool_bytes = grant_.pool_bytes;
  const std::uint64_t has_bytes = serving_bytes(segments_, pool_bytes);
  const auto next = static_cast<std::uint32_t>(slots_.size() + 1);
  const bool is_last = next >= grant_.slots;
  if (has_bytes < (is_last ? pool_bytes : std::min(pool_bytes, demand_.least_pool_bytes(next)))) {
    if (segments_.size() == limits::kSegments) return;  // until the trainer has emptied the small ones
    // A pool shrinks by whole segments, so each is a small part of it.
    const std::uint64_t usual =
        round_up(std::max({demand_.held_bytes / 16, pool_bytes / 32, 4 * kMiB}), kChunkBytes);
    const std::uint64_t missing = pool_bytes - has_bytes;
    const std::uint64_t least = round_up(Segment::least_bytes(pool_bytes), kBlockBytes);
    make<Segment>(missing < usual + least ? std::max(missing, least) : usual, [this](auto segment) {
      if (grant_.slots > 0) segments_.push_back(std::move(segment));
    });
  } else if (slots_.size() < grant_.slots) {
    make<Slot>(grant_.slot_bytes, [this](auto slot) {
      if (slots_.size() < grant_.slots) slots_.push_back(std::move(slot));
    });
  }
}

template <class Kind>
void Ring::make(std::uint64_t size_bytes, std::function<void(std::shared_ptr<Kind>)> on_made) {
  making_ = true;
  auto made = std::make_shared<std::shared_ptr<Kind>>();
  const auto work = [this, made, size_bytes, node = node_] {
    constexpr std::uint64_t kStride = 32 * kMiB;
    auto block = Kind::create(key_, size_bytes);
    const auto bytes = block->memory().bytes();
    numa::prefer(bytes, node);
    for (std::uint64_t at = 0; at < bytes.size(); at += kStride, ++progress_)
      block->memory().commit_pages(at, std::min(kStride, bytes.size() - at));
    *made = std::move(block);
  };
  strand_.push(work, [this, made, on_made = std::move(on_made)](const std::exception_ptr& error) {
    making_ = false;
    if (error) {
      grant_.slots = 0;
      return changed_(protocol::failure_from(error).message);
    }
    on_made(std::move(*made));
    changed_({});
    advance();
  });
}

void Ring::abandon_captures() {
  for (const auto& slot : slots_) {
    const SlotState state = slot->state();
    if (state.phase == Phase::writing) slot->exchange(state, {.phase = Phase::empty});
    if (state.streamed) slot->window().is_closed = 1;
    slot->update([](SlotState& now) { return std::exchange(now.unsettled, false); });
  }
}

void Ring::forget(const SlotView& snapshot) {
  if (!snapshot.state.busy()) snapshot.slot->exchange(snapshot.state, {.phase = Phase::empty});
}

void Ring::shrink(bool keep_newest) {
  grant_.slots = 0;
  retire([](const Slot&) { return true; }, keep_newest);
  retire_unused_segments();
  free_retired_segments();
}

}  // namespace ckptd
