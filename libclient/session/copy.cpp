#include "libclient/session/copy.hpp"

#include <algorithm>
#include <atomic>

#include "common/os/numa.hpp"
#include "common/os/system.hpp"
#include "common/state/simd.hpp"
#include "libclient/cuda/release.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kLargeBytes = 128 * kKiB;
// Below this, a copy is over before streaming stores pay.
constexpr std::size_t kStreamBytes = 16 * kKiB;
constexpr std::uint64_t kBytesPerThread = 4 * kMiB;

}  // namespace

std::shared_ptr<ClientSlot> ClientSlot::map(Fd memory) {
  // It stays mapped until then, or new memory at its address would pass for pinned.
  return {new ClientSlot(std::move(memory)), [](ClientSlot* slot) {
            slot->pins.any() ? cuda::release_later([slot] { delete slot; }) : delete slot;
          }};
}

void copy_bytes(std::byte* to, std::span<const std::byte> from) {
  if (from.size() >= kStreamBytes) {
    simd::stream_copy(to, from.data(), from.size());
  } else {
    std::memcpy(to, from.data(), from.size());
  }
}

// Threads take runs of chunks of about a chunk's size in all, so that tiny tensors cost no contention.
void for_each_in_parallel(const std::vector<ChunkPlace>& places, std::span<const std::byte> slot_data,
                          unsigned threads, const std::function<void(const ChunkPlace&)>& visit) {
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
  run_parallel(std::min<std::uint64_t>(threads, 1 + total / kBytesPerThread), [&](unsigned worker) {
    if (worker > 0) numa::run_on(numa::preferred_node(slot_data.data()));  // the first is the caller's own
    for (std::size_t run = next++; run + 1 < starts.size(); run = next++) {
      for (std::size_t i = starts[run]; i < starts[run + 1]; ++i) visit(places[i]);
    }
    simd::stream_fence();
  });
}

std::vector<std::byte> download_extent(const Tensor& tensor, const Strided& strided, double timeout_s) {
  std::vector<std::byte> extent(static_cast<std::size_t>(strided.extent()));
  cuda::Copies copies(cuda::Copies::Waiter::host, timeout_s);
  copies.download(copies.follow(tensor), extent,
                  static_cast<const std::byte*>(tensor.data) + strided.lowest());
  copies.finish();
  return extent;
}

std::uint64_t next_offset(std::uint64_t used_bytes, std::uint64_t size_bytes) {
  return round_up(used_bytes, size_bytes >= kLargeBytes ? kBlockBytes : 64);
}

std::vector<std::uint32_t> find_nonfinite(const Snapshot& snapshot, unsigned threads) {
  const auto& arrays = snapshot.description.arrays;
  std::vector<std::atomic<bool>> found(arrays.size());
  for_each_in_parallel(chunk_places(arrays), snapshot.data, threads, [&](const ChunkPlace& place) {
    const Array& array = arrays[place.array];
    if (simd::has_nonfinite(array.dtype,
                            snapshot.data.subspan(array.slot_offset + place.offset, place.size_bytes)))
      found[place.array] = true;
  });
  std::vector<std::uint32_t> indices;
  for (std::uint32_t i = 0; i < found.size(); ++i) {
    if (found[i]) indices.push_back(i);
  }
  return indices;
}

}  // namespace ckptd
