#include "common/ipc/slot.hpp"

#include <algorithm>

#include "common/os/assert.hpp"

namespace ckptd {
namespace {

struct Contents {
  std::uint64_t offset;  // of the description, which the table follows
  std::uint64_t description_bytes;
  std::uint64_t chunks;
  std::uint64_t changed_bytes;
  std::uint64_t blocks;
  SnapshotHeader header;
  std::array<std::uint64_t, limits::kSegments> block_ids;
};

struct SlotPage {
  Block::Prefix prefix;
  Contents contents;
  StreamWindow window;
  SlotLease lease;
};
static_assert(sizeof(ChunkRef) == 32 && kCauseCount <= 32);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);
static_assert(sizeof(SlotPage) <= Slot::kHeaderBytes && std::is_trivially_copyable_v<SnapshotHeader>);

SlotPage& page_of(const SharedMemory& memory) { return *reinterpret_cast<SlotPage*>(memory.bytes().data()); }

std::uint64_t pack(const SlotState& state) {
  const auto bit = [](bool set, int position) { return static_cast<std::uint64_t>(set) << position; };
  return static_cast<std::uint64_t>(state.phase) | bit(state.held, 2) | bit(state.owed, 3) |
         bit(state.durable, 4) | bit(state.protect, 5) | bit(state.urgent, 6) | bit(state.tentative, 7) |
         static_cast<std::uint64_t>(state.cause) << 8 | bit(state.kept, 13) | bit(state.unsettled, 14) |
         bit(state.streamed, 15) | state.sequence << 16;
}

SlotState unpack(std::uint64_t word) {
  const auto bit = [word](int position) { return ((word >> position) & 1) != 0; };
  return {static_cast<Phase>(word & 3),         bit(2),     bit(3), bit(4),  bit(5),  bit(6),
          static_cast<Cause>((word >> 8) & 31), word >> 16, bit(7), bit(15), bit(13), bit(14)};
}

template <class Read>
auto reading_slot(Read read) {
  try {
    return read();
  } catch (const CorruptCheckpoint& error) {
    fail(ErrorCode::corrupt, "a snapshot in shared memory was overwritten: ", error.what());
  }
}

Contents checked_contents(const Slot& slot) {
  const Contents contents = page_of(slot.memory()).contents;
  std::atomic_signal_fence(std::memory_order_seq_cst);  // the checks below must use the copy
  const auto& [offset, description_bytes, chunks, changed_bytes, blocks, header, block_ids] = contents;
  const std::uint64_t room = slot.capacity();
  if (offset > room ||
      description_bytes > std::min<std::uint64_t>(room - offset, limits::kDescriptionBytes) ||
      chunks > (room - offset - description_bytes) / sizeof(ChunkRef) || blocks > block_ids.size() ||
      header.id.step < 0 || !header.has_possible_ranks() || !(header.time >= 0 && header.time < 1e12)) {
    fail(ErrorCode::corrupt, "its header is out of range");
  }
  return contents;
}

ChunkTable checked_table(Slot& slot, const Contents& contents, const Segments& pool) {
  ChunkTable table{
      {}, std::vector<ChunkRef>(contents.chunks), std::min(contents.changed_bytes, limits::kStateBytes)};
  for (const std::uint64_t id : std::span(contents.block_ids).first(contents.blocks)) {
    table.blocks.push_back(id == slot.id() ? slot.shared_from_this() : find_block(pool, id));
    if (!table.blocks.back()) fail(ErrorCode::corrupt, "a part of its memory is gone");
  }
  std::ranges::copy(slot.payload().subspan(contents.offset + contents.description_bytes,
                                           contents.chunks * sizeof(ChunkRef)),
                    std::as_writable_bytes(std::span(table.refs)).begin());
  const auto is_sound = [&](const ChunkRef& ref) {
    if (ref.known > ChunkRef::Known::nonfinite) return false;
    if (ref.is_borrowed())
      return ref.facts() && ref.offset < contents.header.world_size && ref.offset != contents.header.rank;
    if (ref.place != ChunkRef::Place::block || ref.block >= table.blocks.size()) return false;
    const std::uint64_t room = table.blocks[ref.block]->capacity();
    return ref.offset <= room && ref.size_bytes <= room - ref.offset;
  };
  if (!std::ranges::all_of(table.refs, is_sound)) fail(ErrorCode::corrupt, "its table is out of range");
  return table;
}

bool is_window(const std::vector<ChunkRef>& cells) {
  return !cells.empty() && cells.size() <= StreamWindow::kMostCells &&
         std::ranges::all_of(cells, [](const ChunkRef& cell) {
           return !cell.is_borrowed() && cell.size_bytes == kChunkBytes;
         });
}

bool covers(const std::vector<ChunkRef>& refs, const std::vector<Array>& arrays) {
  auto ref = refs.begin();
  for (const Array& array : arrays) {
    for (std::uint64_t left = array.size_bytes(); left > 0; left -= ref++->size_bytes) {
      if (ref == refs.end() || ref->size_bytes != std::min<std::uint64_t>(left, kChunkBytes)) return false;
    }
  }
  return ref == refs.end();
}

}  // namespace

std::shared_ptr<Slot> Slot::create(std::uint64_t ring_key, std::uint64_t capacity_bytes) {
  auto slot = std::make_shared<Slot>(create_memory(Kind::slot, ring_key, capacity_bytes));
  slot->prefix().state = pack({.phase = Phase::empty});
  return slot;
}

SlotState Slot::state() const { return unpack(prefix().state.load()); }

bool Slot::exchange(const SlotState& expected, const SlotState& desired) {
  std::uint64_t word = pack(expected);
  if (!prefix().state.compare_exchange_strong(word, pack(desired))) return false;
  // It pairs with the fence in `still_holds`. Without it, on Arm, a follower could see the bytes that are
  // written next before it sees this swap.
  std::atomic_thread_fence(std::memory_order_release);
  return true;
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

void Slot::describe(const SnapshotHeader& header, std::string_view description, const ChunkTable& chunks,
                    std::uint64_t offset) {
  const auto table = std::as_bytes(std::span(chunks.refs));
  CKPTD_ASSERT(offset + description.size() + table.size() <= capacity() &&
               chunks.blocks.size() <= limits::kSegments);
  const auto to = payload().subspan(offset).begin();
  std::ranges::copy(table, std::ranges::copy(std::as_bytes(std::span(description)), to).out);
  Contents& contents = page_of(memory()).contents;
  contents = {offset, description.size(), chunks.refs.size(), chunks.changed_bytes, chunks.blocks.size(),
              header};
  std::ranges::transform(chunks.blocks, contents.block_ids.begin(), &Block::id);
}

std::optional<SnapshotHeader> Slot::header(std::uint64_t sequence) const {
  if (!state().holds(sequence)) return std::nullopt;
  const SnapshotHeader header = page_of(memory()).contents.header;
  // A read-modify-write orders the copy before the second look at the word.
  return unpack(prefix().state.fetch_add(0)).holds(sequence) ? std::optional(header) : std::nullopt;
}

Snapshot Slot::snapshot(const Segments& pool) {
  return reading_slot([&] {
    const Contents contents = checked_contents(*this);
    const std::string copy(reinterpret_cast<const char*>(payload().data()) + contents.offset,
                           contents.description_bytes);
    Snapshot snapshot{contents.header, decode<Description>(copy), checked_table(*this, contents, pool)};
    snapshot.description.validate(contents.header.data_bytes);
    const auto& refs = snapshot.chunks.refs;
    if (!(state().streamed ? is_window(refs) : covers(refs, snapshot.description.arrays)))
      fail(ErrorCode::corrupt, "its table does not fit its tensors");
    if (snapshot.chunks.is_damaged()) fail(ErrorCode::corrupt, "its chunks may have changed");
    return snapshot;
  });
}

ChunkTable Slot::table(const Segments& pool) {
  return reading_slot([&] { return checked_table(*this, checked_contents(*this), pool); });
}

bool Slot::refers_to(const Segment& segment) const {
  const Contents& contents = page_of(memory()).contents;
  const auto ids =
      std::span(contents.block_ids).first(std::min<std::size_t>(contents.blocks, limits::kSegments));
  return std::ranges::find(ids, segment.id()) != ids.end();
}

// A sequence number may be used again once its snapshot has been given up, so the header is compared too.
bool Slot::still_holds(std::uint64_t sequence, const CheckpointId& id, std::uint64_t nonce) const {
  std::atomic_thread_fence(std::memory_order_acquire);
  const SnapshotHeader& header = page_of(memory()).contents.header;
  return state().holds(sequence) && header.id == id && header.nonce == nonce;
}

SlotLease& Slot::lease() const { return page_of(memory()).lease; }

StreamWindow& Slot::window() const { return page_of(memory()).window; }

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
      std::find_if(views.rbegin(), views.rend(), [](const auto& view) { return view.state.may_be_floor(); });
  if (floor != views.rend()) views.erase(views.begin(), std::prev(floor.base()));
  return views;
}

}  // namespace ckptd
