#include "daemon/core/base/ring.hpp"

#include <algorithm>

#include "common/os/system.hpp"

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
  fds.reserve(slots_.size());
  for (const auto& slot : slots_) fds.push_back(duplicate(slot->memory().fd()));
  return fds;
}

std::uint64_t Ring::resident_bytes() const {
  std::uint64_t total = 0;
  for (const auto& slot : slots_) total += slot->capacity();
  return total;
}

std::uint64_t Ring::cost(const Grant& grant) const {
  const auto [slots, slot_bytes] = grant;
  std::uint64_t total = slots * slot_bytes;
  for (const auto& slot : slots_)
    total += slots > 0 ? std::max(slot->capacity(), slot_bytes) - slot_bytes : 0;
  return total;
}

void Ring::grant(const Grant& grant) {
  granted_slots_ = grant.slots;
  slot_bytes_ = grant.slot_bytes;
  advance();
}

void Ring::adopt(std::vector<Fd> slots) {
  for (Fd& fd : slots) {
    const std::uint64_t inode = inode_of(fd.get());
    if (std::any_of(slots_.begin(), slots_.end(),
                    [&](const auto& slot) { return slot->memory().inode() == inode; }))
      continue;
    auto slot = std::make_shared<Slot>(SharedMemory(std::move(fd)));
    if (slot->state().phase == Phase::retired) continue;
    if (!slot->belongs_to(key_) || slots_.size() == limits::kSlots) {
      fail(ErrorCode::invalid_argument, "a slot that was handed back does not belong to this run");
    }
    // The last daemon no longer reads it. Whatever it was writing is still owed.
    slot->update([](SlotState& state) { return std::exchange(state.held, false); });
    slot_bytes_ = std::max(slot_bytes_, slot->capacity());
    slots_.push_back(std::move(slot));
  }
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
    if (state.busy() || is_kept || !slot->exchange(state, {})) continue;
    slots_.erase(slots_.begin() + static_cast<std::ptrdiff_t>(i));
    strand_.push([slot] { slot->memory().discard_pages(); }, {});
    any = true;
  }
  if (any) changed_({});
}

void Ring::advance() {
  if (granted_slots_ == 0) return;
  retire([this](const Slot& slot) { return slot.capacity() != slot_bytes_; }, true);
  retire(
      [this](const Slot& slot) {
        return slots_.size() > granted_slots_ || slot.state().phase == Phase::retired;
      },
      true);
  if (!making_ && slots_.size() < granted_slots_) make_slot();
}

void Ring::make_slot() {
  making_ = true;
  auto made = std::make_shared<std::shared_ptr<Slot>>();
  const auto work = [this, made, size_bytes = slot_bytes_, node = node_] {
    constexpr std::uint64_t kStride = 32 * kMiB;
    auto slot = Slot::create(key_, size_bytes);
    const auto bytes = slot->memory().bytes();
    numa::prefer(bytes, node);
    for (std::uint64_t at = 0; at < bytes.size(); at += kStride, ++progress_)
      slot->memory().commit_pages(at, std::min(kStride, bytes.size() - at));
    *made = std::move(slot);
  };
  strand_.push(work, [this, made](const std::exception_ptr& error) {
    making_ = false;
    if (error) {
      granted_slots_ = 0;
      return changed_(protocol::failure_from(error).message);
    }
    if (slots_.size() < granted_slots_) {
      slots_.push_back(std::move(*made));
      changed_({});
    }
    advance();
  });
}

void Ring::abandon_captures() {
  for (const auto& slot : slots_) {
    if (const SlotState state = slot->state(); state.phase == Phase::writing)
      slot->exchange(state, {.phase = Phase::empty});
  }
}

void Ring::forget(const SlotView& snapshot) {
  if (!snapshot.state.busy()) snapshot.slot->exchange(snapshot.state, {.phase = Phase::empty});
}

void Ring::shrink(bool keep_newest) {
  granted_slots_ = 0;
  retire([](const Slot&) { return true; }, keep_newest);
}

}  // namespace ckptd
