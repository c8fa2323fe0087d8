#include "libclient/session/pool.hpp"

#include <algorithm>

#include "libclient/session/copy.hpp"

namespace ckptd {
namespace {

// Whole chunks fill the pool from its front, where they leave no gaps. Shorter ones fill it from its end, the
// large ones first.
constexpr int kSizeClasses = 3;
int size_class(const ChunkRef& ref) {
  return ref.size_bytes == kChunkBytes ? 0 : ref.size_bytes >= kLargeBytes ? 1 : 2;
}

// The gap before the next chunk is too small for any, and counting it keeps neighbours in one extent.
std::uint64_t end_of(const ChunkRef& ref) { return next_offset(ref.offset + ref.size_bytes, 0); }

}  // namespace

std::vector<Pool::Extent> Pool::extents_of(const ChunkTable& table) {
  std::vector<Extent> extents;
  for (const ChunkRef& ref : table.refs) {
    if (ref.place != ChunkRef::Place::block) continue;
    const std::uint64_t segment = table.blocks[ref.block]->id();
    if (!extents.empty() && extents.back().segment == segment && extents.back().end == ref.offset) {
      extents.back().end = end_of(ref);
    } else {
      extents.push_back({segment, ref.offset, end_of(ref)});
    }
  }
  merge(extents);
  return extents;
}

void Pool::merge(std::vector<Extent>& extents) {
  std::ranges::sort(extents, {},
                    [](const Extent& extent) { return std::pair(extent.segment, extent.begin); });
  std::size_t count = 0;
  for (const Extent extent : extents) {
    if (count > 0 && extents[count - 1].segment == extent.segment && extents[count - 1].end >= extent.begin) {
      extents[count - 1].end = std::max(extents[count - 1].end, extent.end);
    } else {
      extents[count++] = extent;
    }
  }
  extents.resize(count);
}

std::vector<Pool::Extent> Pool::extents_in_use(const RingView& ring) {
  auto known = std::exchange(extents_, {});
  std::vector<Extent> used;
  for (const auto& [slot, state] : ready_slots(ring.slots)) {
    std::vector<Extent>& extents = extents_[state.sequence];
    try {
      const auto found = known.find(state.sequence);
      extents = found != known.end() ? std::move(found->second) : extents_of(slot->table(ring.segments));
    } catch (const CorruptCheckpoint&) {
      continue;  // nobody can read that snapshot
    }
    used.insert(used.end(), extents.begin(), extents.end());
  }
  return used;
}

std::vector<Pool::Gap> Pool::gaps_between(const std::vector<Extent>& used, const Segments& segments) const {
  std::vector<Gap> gaps;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const Segment& segment = *segments[i];
    if (!segment.is_open()) continue;
    std::uint64_t begin = 0;
    for (auto extent = std::ranges::lower_bound(used, segment.id(), {}, &Extent::segment);
         extent != used.end() && extent->segment == segment.id(); begin = extent++->end) {
      if (begin < extent->begin) gaps.push_back({i, begin, extent->begin});
    }
    if (begin < segment.capacity()) gaps.push_back({i, begin, segment.capacity()});
  }
  return gaps;
}

std::optional<std::uint64_t> Pool::Gap::take(std::uint64_t size_bytes) {
  if (end - begin < size_bytes) return std::nullopt;
  const std::uint64_t alignment = next_offset(1, size_bytes);
  const bool is_whole = size_bytes == kChunkBytes;
  const std::uint64_t offset =
      is_whole ? round_up(begin, alignment) : (end - size_bytes) / alignment * alignment;
  if (offset < begin || offset + size_bytes > end) return std::nullopt;
  is_whole ? begin = offset + size_bytes : end = offset;
  return offset;
}

Pool::Outcome Pool::allocate(const RingView& ring, ChunkTable& table) {
  std::vector<Extent> used = extents_in_use(ring);
  const std::vector<Extent> shared = extents_of(table);
  used.insert(used.end(), shared.begin(), shared.end());
  merge(used);
  std::vector<Gap> gaps = gaps_between(used, ring.segments);

  Outcome outcome;
  for (const Extent& extent : used) outcome.used_bytes += extent.end - extent.begin;
  std::vector<std::size_t> placed;
  const std::size_t known_blocks = table.blocks.size();
  for (int sizes = 0; sizes < kSizeClasses; ++sizes) {
    if (sizes == 1) std::ranges::reverse(gaps);
    std::stable_partition(gaps.begin(), gaps.end(),
                          [&](const Gap& gap) { return may_share(*ring.segments[gap.segment]); });
    auto gap = gaps.begin();
    for (std::size_t n = 0; n < table.refs.size(); ++n) {
      const std::size_t i = sizes == 0 ? n : table.refs.size() - 1 - n;
      ChunkRef& ref = table.refs[i];
      if (ref.place != ChunkRef::Place::none || size_class(ref) != sizes) continue;
      outcome.used_bytes += ref.size_bytes;
      std::optional<std::uint64_t> offset;
      while (gap != gaps.end() && !(offset = gap->take(ref.size_bytes))) ++gap;
      if (!offset) {
        outcome.missing_bytes += ref.size_bytes;
        continue;
      }
      const auto& segment = ring.segments[gap->segment];
      const bool follows = !placed.empty() && table.blocks[table.refs[placed.back()].block] == segment;
      ref.block = follows ? table.refs[placed.back()].block : table.number_of(segment);
      ref.offset = *offset;
      ref.place = ChunkRef::Place::block;
      placed.push_back(i);
    }
  }
  if (outcome.missing_bytes == 0) return outcome;
  for (const std::size_t i : placed) table.refs[i].place = ChunkRef::Place::none;
  table.blocks.resize(known_blocks);
  return outcome;
}

bool Pool::may_share(const Block& block) const {
  const auto* segment = dynamic_cast<const Segment*>(&block);
  return segment != nullptr && segment->is_open() && !leaving_.contains(block.id());
}

// Those go that hold the least of the newest snapshot. They stay picked, or the snapshots would only wander.
void Pool::pick_leaving(const RingView& ring) {
  const std::uint64_t pool_bytes = ring.grant.pool_bytes;
  if (std::exchange(picked_for_bytes_, pool_bytes) < pool_bytes) leaving_.clear();
  std::erase_if(leaving_, [&ring](std::uint64_t id) { return !find_block(ring.segments, id); });
  Segments staying;
  std::uint64_t staying_bytes = 0;
  for (const auto& segment : ring.segments) {
    if (!segment->serves(pool_bytes)) leaving_.insert(segment->id());
    if (leaving_.contains(segment->id())) continue;
    staying.push_back(segment);
    staying_bytes += segment->capacity();
  }
  const auto can_go = [&](const auto& segment) { return staying_bytes - segment->capacity() >= pool_bytes; };
  if (std::ranges::none_of(staying, can_go)) return;

  extents_in_use(ring);
  std::map<std::uint64_t, std::uint64_t> held_bytes;
  if (!extents_.empty()) {
    for (const Extent& extent : extents_.rbegin()->second)
      held_bytes[extent.segment] += extent.end - extent.begin;
  }
  std::ranges::stable_sort(staying, {},
                           [&held_bytes](const auto& segment) { return held_bytes[segment->id()]; });
  for (const auto& segment : staying) {
    if (!can_go(segment)) continue;
    leaving_.insert(segment->id());
    staying_bytes -= segment->capacity();
  }
}

bool Pool::give_back(const RingView& ring) {
  if (ring.grant.slots == 0) return false;
  pick_leaving(ring);
  if (leaving_.empty()) return false;
  const auto snapshots = ready_slots(ring.slots);
  bool any = false;
  for (const auto& segment : ring.segments) {
    const auto refers = [&segment](const SlotView& view) { return view.slot->refers_to(*segment); };
    if (!leaving_.contains(segment->id()) || segment->is_retired() || std::ranges::any_of(snapshots, refers))
      continue;
    segment->retire();
    any = true;
  }
  return any;
}

}  // namespace ckptd
