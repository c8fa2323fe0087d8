#include "libclient/capture/capture_plan.hpp"

#include <algorithm>
#include <set>

#include "common/state/simd.hpp"
#include "store/format/hash.hpp"

namespace ckptd {
namespace {

std::size_t chunk_before(const Changes::Earlier& earlier, const ChunkPlace& place) {
  return earlier.first_chunk + place.offset / kChunkBytes;
}

}  // namespace

bool CapturePlan::unshare() {
  for (std::size_t i = 0; i < is_shared.size(); ++i) {
    if (is_shared[i]) chunks.refs[i].place = ChunkRef::Place::none;
  }
  is_shared.assign(is_shared.size(), false);
  return !std::exchange(chunks.blocks, {}).empty();
}

void CapturePlan::place_in(Slot& slot, const SlotLayout& layout) {
  is_in_slot = true;
  chunks.blocks = {slot.shared_from_this()};
  for (const ChunkPlace& place : layout.places) {
    ChunkRef& ref = chunks.refs[place.index];
    ref.place = ChunkRef::Place::block;
    ref.offset = layout.description.arrays[place.array].slot_offset + place.offset;
    is_shared[place.index] = layout.tree.sources[place.array] == nullptr;  // it was filled in place
  }
}

CapturePlanner::CapturePlanner(Session& session, const Room& room, const protocol::ClientConfig& config,
                               std::optional<std::uint32_t> rank)
    : session_(session), room_(room), mode_(config.capture), threads_(config.copy_threads) {
  if (rank) replicas_.emplace(session, *rank);
}

CapturePlan CapturePlanner::plain(const SlotLayout& layout) {
  CapturePlan plan{.is_shared = std::vector<bool>(layout.places.size())};
  plan.chunks.refs.reserve(layout.places.size());
  for (const ChunkPlace& place : layout.places) {
    plan.chunks.refs.push_back({.size_bytes = static_cast<std::uint32_t>(place.size_bytes)});
    plan.held_bytes += place.size_bytes;
  }
  plan.chunks.changed_bytes = plan.held_bytes;
  return plan;
}

CapturePlan CapturePlanner::plan(const SlotLayout& layout, std::span<const Tensor> guarded,
                                 double device_timeout_s) {
  CapturePlan plan = plain(layout);
  plan.generation = room_.generation();
  const auto& arrays = layout.description.arrays;
  const bool deals = replicas_ && replicas_->count() > 1;
  plan.keys.resize(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (deals || Changes::follows(arrays[i])) plan.keys[i] = key_of(arrays[i]);
  }
  const Matches matches = changes_.match(layout, plan.keys);
  const auto is_steady = [](const auto& match) { return match && match->is_steady; };
  if (!deals && std::ranges::none_of(matches, is_steady)) return plan;

  const std::vector<std::size_t> readable = readable_arrays(layout, guarded);
  const auto chosen = deals ? replicas_->choose(layout, plan.keys, readable) : std::vector<std::size_t>();
  std::vector<bool> is_hashed(arrays.size());
  for (const std::size_t array : readable) is_hashed[array] = is_steady(matches[array]);
  for (const std::size_t array : chosen) is_hashed[array] = true;
  std::vector<ChunkPlace> places;
  std::ranges::copy_if(layout.places, std::back_inserter(places),
                       [&](const ChunkPlace& place) { return is_hashed[place.array]; });

  hash(layout, places, matches, device_timeout_s, plan);
  if (deals) plan.deal = replicas_->deal(layout, plan.keys, chosen, plan.chunks);
  plan.chunks.changed_bytes = plan.held_bytes = plan.chunks.held_bytes();
  // A signal handler may have saved while it waited for the other ranks.
  if (changes_.has_last() && plan.generation == room_.generation()) share(places, matches, plan);
  return plan;
}

std::vector<std::size_t> CapturePlanner::readable_arrays(const SlotLayout& layout,
                                                         std::span<const Tensor> guarded) const {
  using protocol::CaptureMode;
  std::set<const void*> late;
  for (const Tensor& tensor : mode_ == CaptureMode::overlap ? guarded : std::span<const Tensor>())
    late.insert(tensor.data);
  std::vector<std::size_t> readable;
  for (std::size_t i = 0; i < layout.tree.sources.size(); ++i) {
    const Tensor& source = *layout.tree.sources[i];
    if (layout.places_of(i).empty() || late.contains(source.data)) continue;
    if (source.memory == Memory::host ||
        (mode_ == CaptureMode::blocking && Strided(source, layout.description.arrays[i].order).contiguous()))
      readable.push_back(i);
  }
  return readable;
}

void CapturePlanner::hash(const SlotLayout& layout, const std::vector<ChunkPlace>& places,
                          const Matches& matches, double device_timeout_s, CapturePlan& plan) {
  SourceReader reader(layout, device_timeout_s);
  for (const ChunkPlace& place : places) {
    if (layout.tree.sources[place.array]->memory == Memory::cuda) reader.follow(place.array);
  }
  if (!scratch_ && std::ranges::any_of(
                       places, [&reader](const ChunkPlace& place) { return reader.in_place(place).empty(); }))
    scratch_ = Scratch::make(most_workers(threads_));
  for_each_in_parallel(places, changes_.last(), threads_, [&](const ChunkPlace& place, unsigned worker) {
    auto bytes = reader.in_place(place);
    if (bytes.empty()) {
      reader.copy(place, scratch_->of(worker).data(), scratch_->pins());
      bytes = scratch_->of(worker).first(place.size_bytes);
    }
    const DType dtype = layout.description.arrays[place.array].dtype;
    std::optional<ChunkFacts> before;
    if (const auto& earlier = matches[place.array]) {
      const std::size_t chunk = chunk_before(*earlier, place);
      before = earlier->is_steady && changes_.has_last() ? changes_.facts_of(chunk, dtype)
                                                         : changes_.last().refs[chunk].facts();
    }
    const Hash hash = hash_of(bytes);
    plan.chunks.refs[place.index].set_facts(
        before && before->hash == hash ? *before : ChunkFacts{hash, simd::has_nonfinite(dtype, bytes)});
  });
}

void CapturePlanner::share(const std::vector<ChunkPlace>& places, const Matches& matches,
                           CapturePlan& plan) const {
  const ChunkTable& last = changes_.last();
  std::vector<bool> may_share;
  for (const auto& block : last.blocks) may_share.push_back(room_.pool().may_share(*block));
  for (const ChunkPlace& place : places) {
    ChunkRef& ref = plan.chunks.refs[place.index];
    const auto& earlier = matches[place.array];
    if (!earlier || ref.is_borrowed()) continue;
    const ChunkRef& before = last.refs[chunk_before(*earlier, place)];
    if (before.is_borrowed() || !before.facts() || before.hash != ref.hash) continue;
    plan.chunks.changed_bytes -= ref.size_bytes;  // also if it has to move
    if (!may_share[before.block]) continue;
    ref = before;
    ref.block = plan.chunks.number_of(last.blocks[before.block]);
    plan.is_shared[place.index] = true;
  }
}

protocol::Demand CapturePlanner::estimate(const SlotLayout& layout, std::uint64_t growth_bytes) const {
  protocol::Demand demand{layout.slot_bytes()};
  const auto& arrays = layout.description.arrays;
  // Among ranks, a tensor that is no shard is most likely a replica.
  std::uint64_t dealt_bytes = 0;
  std::uint64_t total = 0;
  const bool deals = replicas_ && mode_ == protocol::CaptureMode::blocking;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    total += arrays[i].size_bytes();
    if (deals && arrays[i].full_shape.empty() && layout.tree.marks[i] != Mark::per_rank)
      dealt_bytes += arrays[i].size_bytes();
  }
  demand.held_bytes = total;
  if (dealt_bytes >= kMiB) {
    const std::uint64_t count = replicas_->count();
    demand.held_bytes -= dealt_bytes - dealt_bytes / count;
    if (2 * dealt_bytes > total) growth_bytes /= count;
  }
  demand.changed_bytes = demand.held_bytes;
  if (const ChunkTable& last = changes_.last();
      changes_.has_last() && last.refs.size() == layout.places.size()) {
    demand.held_bytes = last.held_bytes();
    demand.changed_bytes = std::min(last.changed_bytes, demand.held_bytes);
  }
  demand.held_bytes += growth_bytes;
  demand.changed_bytes += growth_bytes;
  if (growth_bytes > 0) demand.slot_bytes *= 4;  // such as for two moments and a counter with each parameter
  return demand;
}

std::optional<protocol::Demand> CapturePlanner::least(const SlotLayout& layout) const {
  if (!replicas_ || replicas_->count() == 1) return std::nullopt;
  std::uint64_t total = 0;
  for (const ChunkPlace& place : layout.places)
    total += place.size_bytes / (layout.tree.marks[place.array] == Mark::per_rank ? 1 : replicas_->count());
  return protocol::Demand{layout.slot_bytes(), total, total};
}

void CapturePlanner::on_captured(const SlotLayout& layout, const CapturePlan& plan) {
  if (!plan.is_in_slot) changes_.on_captured(layout.description.arrays, plan.keys, plan.chunks);
}

void CapturePlanner::adopt_newest() {
  const RingView ring = session_.ring();
  const auto snapshots = ready_slots(ring.slots);
  if (changes_.has_last() || snapshots.empty() || snapshots.back().state.streamed) return;
  try {
    const auto& [slot, state] = snapshots.back();
    const Snapshot newest = slot->snapshot(ring.segments);
    if (slot->state().holds(state.sequence)) changes_.adopt(newest);
  } catch (const CorruptCheckpoint&) {
    return;  // the next save copies everything
  }
}

void CapturePlanner::release() {
  scratch_.reset();
  changes_.forget_last();
}

}  // namespace ckptd
