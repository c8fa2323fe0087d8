#include "libclient/capture/state_copy.hpp"

#include <cstring>
#include <map>
#include <set>

#include "store/format/hash.hpp"

namespace ckptd {
namespace {

constexpr std::uint64_t kBufferAlignment = 256;

const std::byte* bytes_of(const Tensor& tensor) { return static_cast<const std::byte*>(tensor.data); }

cuda::Copies::Waiter waiter_for(const StateCopy::Options& options) {
  return options.guarded.empty() && options.buffers == nullptr ? cuda::Copies::Waiter::host
                                                               : cuda::Copies::Waiter::device;
}

}  // namespace

StateCopy::StateCopy(const SlotLayout& layout, CapturePlan& plan, const Options& options)
    : layout_(layout),
      plan_(plan),
      threads_(options.threads),
      waiting_(layout.description.arrays.size()),
      device_(waiter_for(options), options.device_timeout_s) {
  const auto& arrays = layout.description.arrays;
  const auto& sources = layout.tree.sources;
  std::set<std::pair<const void*, std::size_t>> guarded;
  for (const Tensor& tensor : options.guarded) guarded.emplace(tensor.data, tensor.size_bytes());

  std::vector<std::size_t> unguarded;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const Tensor* source = sources[i];
    if (source == nullptr || (guarded.empty() && source->memory == Memory::host) || source->size_bytes() == 0)
      continue;
    const Strided strided(*source, arrays[i].order);
    const bool on_device = source->memory == Memory::cuda;
    if (!strided.contiguous()) {
      if (on_device) gather_from_device(i, strided, options.device_timeout_s);
    } else if (guarded.contains({source->data, source->size_bytes()})) {
      waiting_[i] = bytes_of(*source);
      // Now, so that the copy follows the work up to this save and not the next step's.
      if (on_device) from_device_.emplace_back(i, device_.follow(*source));
    } else if (on_device) {
      unguarded.push_back(i);
    }
  }
  start_on_devices(unguarded, options.buffers);

  std::vector<ChunkPlace> at_once;
  at_once.reserve(layout.places.size());
  for (const ChunkPlace& place : layout.places) {
    if (!plan.copies(place.index)) continue;
    if (sources[place.array]->memory == Memory::host) {
      (waiting_[place.array] != nullptr ? from_host_ : at_once).push_back(place);
    } else if (plan.chunks.refs[place.index].facts()) {
      hashed_on_device_.push_back(place);
    }
  }
  for_each_in_parallel(at_once, plan.chunks, threads_, [&](const ChunkPlace& place, unsigned) {
    const Tensor& source = *sources[place.array];
    const Strided strided(source, arrays[place.array].order);
    const auto to = plan.chunks.bytes_of(place.index);
    const bool is_hashed = plan.chunks.refs[place.index].facts().has_value();
    if (!strided.contiguous()) {
      strided.gather(bytes_of(source), place.offset, to);
    } else if (is_hashed) {
      std::memcpy(to.data(), bytes_of(source) + place.offset, to.size());  // through the cache, for the hash
    } else {
      copy_bytes(to.data(), {bytes_of(source) + place.offset, to.size()});
    }
    if (is_hashed) hash_copy(place);
  });
  if (can_wait() && !unguarded.empty()) device_.hold_back_streams();
}

void StateCopy::gather_from_device(std::size_t array, const Strided& strided, double timeout_s) {
  const auto extent = download_extent(*layout_.tree.sources[array], strided, timeout_s);
  for (const ChunkPlace& place : layout_.places_of(array))
    strided.gather(extent.data() - strided.lowest(), place.offset, plan_.chunks.bytes_of(place.index));
}

// Chunks that lie side by side go in one copy.
void StateCopy::download(int device, std::size_t array, const std::byte* from) {
  const ChunkTable& chunks = plan_.chunks;
  const std::size_t last = layout_.first_chunks[array + 1];
  for (std::size_t chunk = layout_.first_chunks[array], end = chunk; chunk < last; chunk = ++end) {
    while (end < last && plan_.copies(end)) ++end;
    while (chunk < end) {
      const std::byte* start = from + layout_.places[chunk].offset;
      cuda::Pins& pins = pins_of(*chunks.blocks[chunks.refs[chunk].block]);
      device_.download(device, chunks.take_run(chunk, end), start, &pins);
    }
  }
}

void StateCopy::start_on_devices(const std::vector<std::size_t>& unguarded, cuda::DeviceBuffers* buffers) {
  const auto& arrays = layout_.description.arrays;
  const auto& sources = layout_.tree.sources;
  std::map<int, std::vector<std::size_t>> by_device;
  for (const std::size_t i : unguarded) by_device[device_.follow(*sources[i])].push_back(i);
  for (const auto& [device, indices] : by_device) {
    std::uint64_t total = 0;
    for (const std::size_t i : indices) total += round_up(arrays[i].size_bytes(), kBufferAlignment);
    std::byte* room = buffers != nullptr ? buffers->get(device, total) : nullptr;
    lacked_room_ = lacked_room_ || (buffers != nullptr && room == nullptr);
    for (const std::size_t i : indices) {
      if (room == nullptr) {
        download(device, i, bytes_of(*sources[i]));
        continue;
      }
      device_.duplicate(device, {room, arrays[i].size_bytes()}, bytes_of(*sources[i]));
      waiting_[i] = room;
      from_device_.emplace_back(i, device);
      room += round_up(arrays[i].size_bytes(), kBufferAlignment);
    }
  }
}

void StateCopy::finish() {
  device_.wait_for_queued_work();  // a copy to memory that is not pinned would wait without a deadline
  for (const auto& [i, device] : from_device_) download(device, i, waiting_[i]);
  for_each_in_parallel(from_host_, plan_.chunks, threads_, [this](const ChunkPlace& place, unsigned) {
    copy_bytes(plan_.chunks.bytes_of(place.index).data(),
               {waiting_[place.array] + place.offset, place.size_bytes});
  });
  device_.finish();
  for_each_in_parallel(hashed_on_device_, plan_.chunks, threads_,
                       [this](const ChunkPlace& place, unsigned) { hash_copy(place); });
  plan_.has_broken_deal = has_broken_deal_;
}

// A hash must be that of the copy: another thread may have written the source in between.
void StateCopy::hash_copy(const ChunkPlace& place) {
  ChunkRef& ref = plan_.chunks.refs[place.index];
  const auto bytes = plan_.chunks.bytes_of(place.index);
  if (hash_of(bytes) == ref.hash) return;
  ref.set_facts(examine(layout_.description.arrays[place.array].dtype, bytes));
  const std::vector<bool>& is_divided = plan_.deal.is_divided;
  if (!is_divided.empty() && is_divided[place.array]) has_broken_deal_ = true;
}

}  // namespace ckptd
