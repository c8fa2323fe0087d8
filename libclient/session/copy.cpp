#include "libclient/session/copy.hpp"

#include <algorithm>
#include <atomic>

#include "common/os/numa.hpp"
#include "common/os/system.hpp"
#include "common/state/simd.hpp"

namespace ckptd {
namespace {

// Below this, a copy is over before streaming stores pay.
constexpr std::size_t kStreamBytes = 16 * kKiB;
constexpr std::uint64_t kBytesPerThread = 4 * kMiB;

}  // namespace

void copy_bytes(std::byte* to, std::span<const std::byte> from) {
  if (from.size() >= kStreamBytes) {
    simd::stream_copy(to, from.data(), from.size());
  } else {
    std::memcpy(to, from.data(), from.size());
  }
}

// It looks at each page while that is in the first-level cache, which costs next to nothing.
bool copy_finding_nonfinite(std::byte* to, std::span<const std::byte> from, DType dtype) {
  if (from.size() < kStreamBytes) {
    copy_bytes(to, from);
    return simd::has_nonfinite(dtype, from);
  }
  bool found = false;
  for (std::size_t at = 0; at < from.size(); at += kBlockBytes) {
    const auto page = from.subspan(at, std::min<std::size_t>(kBlockBytes, from.size() - at));
    simd::stream_copy(to + at, page.data(), page.size());
    found = found || simd::has_nonfinite(dtype, page);
  }
  return found;
}

unsigned most_workers(unsigned threads) { return threads > 0 ? threads : std::min(usable_cores(), 8U); }

// Threads take runs of chunks of about a chunk's size in all, so that tiny tensors cost no contention.
void for_each_in_parallel(const std::vector<ChunkPlace>& places, const ChunkTable& table, unsigned threads,
                          const std::function<void(const ChunkPlace&, unsigned)>& visit) {
  if (places.empty()) return;
  std::vector<std::size_t> starts;
  std::uint64_t total = 0;
  for (std::size_t i = 0, run = kChunkBytes; i < places.size();
       run += places[i].size_bytes, total += places[i++].size_bytes) {
    if (run < kChunkBytes) continue;
    starts.push_back(i);
    run = 0;
  }
  starts.push_back(places.size());
  std::atomic<std::size_t> next = 0;
  run_parallel(std::min<std::uint64_t>(most_workers(threads), 1 + total / kBytesPerThread),
               [&](unsigned worker) {
                 // The first is the caller's own.
                 if (worker > 0 && !table.blocks.empty())
                   numa::run_on(numa::preferred_node(table.blocks[0]->payload().data()));
                 for (std::size_t run = next++; run + 1 < starts.size(); run = next++) {
                   for (std::size_t i = starts[run]; i < starts[run + 1]; ++i) visit(places[i], worker);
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

std::vector<std::uint32_t> indices_set_in(const std::vector<std::atomic<bool>>& flags) {
  std::vector<std::uint32_t> indices;
  for (std::uint32_t i = 0; i < flags.size(); ++i) {
    if (flags[i]) indices.push_back(i);
  }
  return indices;
}

std::vector<std::uint32_t> find_nonfinite(const std::vector<Array>& arrays, const ChunkTable& chunks,
                                          unsigned threads, std::span<const ChunkRef::Known> seen) {
  using Known = ChunkRef::Known;
  std::vector<std::atomic<bool>> found(arrays.size());
  auto places = chunk_places(arrays);
  std::erase_if(places, [&](const ChunkPlace& place) {
    const bool was_seen = !seen.empty() && seen[place.index] != Known::nothing;
    const Known known = was_seen ? seen[place.index] : chunks.refs[place.index].known;
    if (known == Known::nonfinite) found[place.array] = true;
    return known != Known::nothing;
  });
  for_each_in_parallel(places, chunks, threads, [&](const ChunkPlace& place, unsigned) {
    if (simd::has_nonfinite(arrays[place.array].dtype, chunks.bytes_of(place.index)))
      found[place.array] = true;
  });
  return indices_set_in(found);
}

}  // namespace ckptd
