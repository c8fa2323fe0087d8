#include "libclient/copy.hpp"

#include <algorithm>
#include <atomic>

#include "common/simd.hpp"
#include "common/system.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kLargeBytes = 128 * kKiB;
// Below this, a copy is over before streaming stores pay.
constexpr std::size_t kStreamBytes = 16 * kKiB;
constexpr std::uint64_t kBytesPerThread = 4 * kMiB;

void copy_bytes(std::byte* to, std::span<const std::byte> from) {
  if (from.size() >= kStreamBytes) {
    simd::stream_copy(to, from.data(), from.size());
  } else {
    std::memcpy(to, from.data(), from.size());
  }
}

// Threads take runs of chunks of about a chunk's size in all, so that tiny tensors cost no contention.
void for_each_in_parallel(const std::vector<ChunkPlace>& places, unsigned threads,
                          const std::function<void(const ChunkPlace&)>& visit) {
  std::vector<std::size_t> starts;
  std::uint64_t total = 0;
  for (std::size_t i = 0, run = kChunkBytes; i < places.size();
       run += places[i].size_bytes, total += places[i++].size_bytes) {
    if (run < kChunkBytes) continue;
    starts.push_back(i);
    run = 0;
  }
  starts.push_back(places.size());
  if (threads == 0) threads = std::min(usable_cores(), 8U);
  std::atomic<std::size_t> next = 0;
  run_parallel(std::min<std::uint64_t>(threads, 1 + total / kBytesPerThread), [&](unsigned) {
    for (std::size_t run = next++; run + 1 < starts.size(); run = next++) {
      for (std::size_t i = starts[run]; i < starts[run + 1]; ++i) visit(places[i]);
    }
    simd::stream_fence();
  });
}

// All the device memory that a tensor with gaps touches, brought to the host.
std::vector<std::byte> download_extent(const Tensor& tensor, const Strided& strided) {
  std::vector<std::byte> extent(static_cast<std::size_t>(strided.extent()));
  cuda::Copies copies;
  copies.download(extent, static_cast<const std::byte*>(tensor.data) + strided.lowest());
  copies.finish();
  return extent;
}

}  // namespace

std::uint64_t next_offset(std::uint64_t used_bytes, std::uint64_t size_bytes) {
  return round_up(used_bytes, size_bytes >= kLargeBytes ? kBlockBytes : 64);
}

void capture_arrays(const std::vector<Array>& arrays, const std::vector<const Tensor*>& sources,
                    ClientSlot& slot, unsigned threads) {
  std::byte* const out = slot.payload().data();
  cuda::Copies device;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const Tensor* source = sources[i];
    if (source == nullptr || source->memory != Memory::cuda || source->size_bytes() == 0) continue;
    const Strided strided(*source, arrays[i].order);
    const std::span to(out + arrays[i].slot_offset, source->size_bytes());
    slot.pin_for(source->data);
    if (strided.contiguous()) {
      device.download(to, static_cast<const std::byte*>(source->data));
    } else {
      strided.gather(download_extent(*source, strided).data() - strided.lowest(), 0, to);
    }
  }
  auto places = chunk_places(arrays);
  std::erase_if(places, [&](const ChunkPlace& place) {
    return sources[place.array] == nullptr || sources[place.array]->memory != Memory::host;
  });
  for_each_in_parallel(places, threads, [&](const ChunkPlace& place) {
    const Tensor& source = *sources[place.array];
    const Strided strided(source, arrays[place.array].order);
    const auto* from = static_cast<const std::byte*>(source.data);
    std::byte* to = out + arrays[place.array].slot_offset + place.offset;
    if (strided.contiguous()) {
      copy_bytes(to, {from + place.offset, place.size_bytes});
    } else {
      strided.gather(from, place.offset, {to, place.size_bytes});
    }
  });
  device.finish();
}

Filler::Filler(const std::vector<Array>& arrays, const std::vector<Fill>& fills)
    : arrays_(arrays), targets_(arrays.size()) {
  for (const auto& [array, tensor, window] : fills) {
    const Array& stored = arrays[array];
    Target target{&tensor, Strided(tensor, stored.order)};
    if (window) target.window.emplace(stored.dtype, stored.shape, stored.order, *window);
    if (tensor.memory == Memory::cuda && !target.strided.contiguous())
      target.staged.resize(tensor.size_bytes());
    targets_[array].push_back(std::move(target));
  }
}

bool Filler::wants(const ChunkPlace& place) const {
  return std::ranges::any_of(targets_[place.array], [&place](const Target& target) {
    return !target.window || target.window->bytes_before(place.offset) <
                                 target.window->bytes_before(place.offset + place.size_bytes);
  });
}

void Filler::deliver(const ChunkPlace& place, std::span<const std::byte> chunk) {
  std::vector<std::byte> scratch;
  for (Target& target : targets_[place.array]) {
    const std::uint64_t offset = target.window ? target.window->bytes_before(place.offset) : place.offset;
    const auto bytes = target.window ? target.window->cut(place.offset, chunk, scratch) : chunk;
    if (bytes.empty()) continue;
    auto* to = static_cast<std::byte*>(target.tensor->data);
    if (!target.staged.empty()) {
      copy_bytes(target.staged.data() + offset, bytes);
    } else if (target.tensor->memory == Memory::cuda) {
      device_.upload(to + offset, bytes);
    } else if (target.strided.contiguous()) {
      copy_bytes(to + offset, bytes);
    } else {
      target.strided.scatter(to, offset, bytes);
    }
  }
  if (chunk.size() >= kStreamBytes) simd::stream_fence();
}

void Filler::deliver_all(std::span<const std::byte> slot_data, unsigned threads) {
  auto places = chunk_places(arrays_);
  std::erase_if(places, [this](const ChunkPlace& place) { return !wants(place); });
  for_each_in_parallel(places, threads, [&](const ChunkPlace& place) {
    deliver(place, slot_data.subspan(arrays_[place.array].slot_offset + place.offset, place.size_bytes));
  });
}

void Filler::finish() {
  // One at a time, since the gaps of one tensor may hold another.
  for (const auto& targets : targets_) {
    for (const auto& [tensor, strided, staged, window] : targets) {
      if (staged.empty()) continue;
      auto extent = download_extent(*tensor, strided);
      strided.scatter(extent.data() - strided.lowest(), 0, staged);
      device_.upload(static_cast<std::byte*>(tensor->data) + strided.lowest(), extent);
    }
  }
  device_.finish();
}

}  // namespace ckptd
