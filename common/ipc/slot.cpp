#include "common/ipc/slot.hpp"

#include <algorithm>
#include <cstring>

namespace ckptd {
namespace {

constexpr std::uint64_t kSlotMagic = 0x31746f6c73706b63;  // "ckpslot1"

struct SlotPage {
  std::atomic<std::uint64_t> state;
  std::uint64_t magic;
  std::uint64_t ring_key;
  std::uint64_t description_bytes;
  SnapshotHeader header;
};
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);
static_assert(sizeof(SlotPage) <= Slot::kHeaderBytes && std::is_trivially_copyable_v<SnapshotHeader>);

SlotPage& page_of(const SharedMemory& memory) { return *reinterpret_cast<SlotPage*>(memory.bytes().data()); }

std::uint64_t pack(const SlotState& state) {
  const auto bit = [](bool set, int position) { return static_cast<std::uint64_t>(set) << position; };
  return static_cast<std::uint64_t>(state.phase) | bit(state.held, 2) | bit(state.owed, 3) |
         bit(state.durable, 4) | bit(state.protect, 5) | bit(state.urgent, 6) | bit(state.tentative, 7) |
         static_cast<std::uint64_t>(state.cause) << 8 | state.sequence << 16;
}

SlotState unpack(std::uint64_t word) {
  const auto bit = [word](int position) { return ((word >> position) & 1) != 0; };
  return {static_cast<Phase>(word & 3),  bit(2),     bit(3), bit(4), bit(5), bit(6),
          static_cast<Cause>(word >> 8), word >> 16, bit(7)};
}

}  // namespace

std::shared_ptr<Slot> Slot::create(std::uint64_t ring_key, std::uint64_t capacity_bytes) {
  auto slot = std::make_shared<Slot>(SharedMemory::create("ckptd-slot", kHeaderBytes + capacity_bytes));
  slot->memory_.commit_pages(0, kHeaderBytes);
  SlotPage& page = page_of(slot->memory_);
  page.magic = kSlotMagic;
  page.ring_key = ring_key;
  page.state = pack({.phase = Phase::empty});
  return slot;
}

bool Slot::belongs_to(std::uint64_t ring_key) const {
  return page_of(memory_).magic == kSlotMagic && page_of(memory_).ring_key == ring_key;
}

SlotState Slot::state() const { return unpack(page_of(memory_).state.load()); }

bool Slot::exchange(const SlotState& expected, const SlotState& desired) {
  std::uint64_t word = pack(expected);
  return page_of(memory_).state.compare_exchange_strong(word, pack(desired));
}

bool Slot::owe(std::uint64_t sequence, Cause cause, bool protect) {
  return update([&](SlotState& state) {
    if (!state.holds(sequence)) return false;
    const bool promoted = is_regular(cause) && !is_regular(state.cause);
    const bool unclaimed = !state.durable && !state.owed;
    if (unclaimed || promoted || (protect && !state.protect)) state.owed = true;
    if (unclaimed || promoted) state.cause = cause;
    state.protect = state.protect || protect;
    state.urgent = state.urgent || is_emergency(cause);
    return true;
  });
}

void Slot::describe(const SnapshotHeader& header, std::string_view description) {
  std::memcpy(payload().data() + header.data_bytes, description.data(), description.size());
  page_of(memory_).description_bytes = description.size();
  page_of(memory_).header = header;
}

std::optional<SnapshotHeader> Slot::header(std::uint64_t sequence) const {
  if (!state().holds(sequence)) return std::nullopt;
  const SnapshotHeader header = page_of(memory_).header;
  // A read-modify-write orders the copy before the second look at the word.
  return unpack(page_of(memory_).state.fetch_add(0)).holds(sequence) ? std::optional(header) : std::nullopt;
}

Snapshot Slot::snapshot() const {
  Snapshot snapshot{page_of(memory_).header, {}, {}};
  const std::uint64_t size = page_of(memory_).description_bytes;
  std::atomic_signal_fence(std::memory_order_seq_cst);  // the checks below must use the copies
  const SnapshotHeader& header = snapshot.header;
  try {
    if (header.data_bytes > capacity() || size > capacity() - header.data_bytes ||
        size > limits::kDescriptionBytes || header.id.step < 0 || header.rank >= header.world_size ||
        header.world_size > limits::kRanks || !(header.time >= 0 && header.time < 1e12)) {
      fail(ErrorCode::corrupt, "its header is out of range");
    }
    const std::string copy(reinterpret_cast<const char*>(payload().data()) + header.data_bytes, size);
    snapshot.description = decode<Description>(copy);
    snapshot.description.validate(header.data_bytes);
  } catch (const CorruptCheckpoint& error) {
    fail(ErrorCode::corrupt, "a snapshot in shared memory was overwritten: ", error.what());
  }
  snapshot.data = payload().first(header.data_bytes);
  return snapshot;
}

std::vector<SlotView> ready_slots(std::span<const std::shared_ptr<Slot>> slots) {
  std::vector<SlotView> views;
  for (const auto& slot : slots) {
    if (const SlotState state = slot->state(); state.ready()) views.push_back({slot, state});
  }
  std::sort(views.begin(), views.end(),
            [](const SlotView& a, const SlotView& b) { return a.state.sequence < b.state.sequence; });
  return views;
}

std::vector<SlotView> floor_and_above(std::span<const std::shared_ptr<Slot>> slots) {
  std::vector<SlotView> views = ready_slots(slots);
  const auto floor =
      std::find_if(views.rbegin(), views.rend(), [](const auto& view) { return !view.state.tentative; });
  if (floor != views.rend()) views.erase(views.begin(), std::prev(floor.base()));
  return views;
}

}  // namespace ckptd
