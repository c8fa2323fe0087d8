#pragma once

// What capturing and restoring share in moving bytes.

#include <atomic>
#include <functional>
#include <vector>

#include "common/state/strides.hpp"
#include "libclient/cuda/copies.hpp"
#include "libclient/session/ring_view.hpp"

namespace ckptd {

// From this size on, an array or a chunk is aligned for direct I/O.
inline constexpr std::size_t kLargeBytes = 128 * kKiB;
// Where the next one goes when `used_bytes` are taken.
std::uint64_t next_offset(std::uint64_t used_bytes, std::uint64_t size_bytes);

// Large copies bypass the cache, and need simd::stream_fence before another thread reads them.
void copy_bytes(std::byte* to, std::span<const std::byte> from);
// The same, and returns whether any of the elements is NaN or infinite.
bool copy_finding_nonfinite(std::byte* to, std::span<const std::byte> from, DType dtype);

// Visits them on threads that follow the NUMA node of the table's memory, and fences each thread's copies.
// `threads` is 0 to choose by the number of cores.
void for_each_in_parallel(const std::vector<ChunkPlace>& places, const ChunkTable& table, unsigned threads,
                          const std::function<void(const ChunkPlace&, unsigned worker)>& visit);
// How many workers that may have.
unsigned most_workers(unsigned threads);

// All the device memory that a tensor with gaps touches, brought to the host.
std::vector<std::byte> download_extent(const Tensor& tensor, const Strided& strided,
                                       double timeout_s = cuda::Copies::kDefaultTimeout_s);

// For flags that threads have set.
std::vector<std::uint32_t> indices_set_in(const std::vector<std::atomic<bool>>& flags);

// The indices of the arrays that hold a NaN or an infinity, in order.
// It does not read the chunks that have been `seen`.
std::vector<std::uint32_t> find_nonfinite(const std::vector<Array>& arrays, const ChunkTable& chunks,
                                          unsigned threads, std::span<const ChunkRef::Known> seen = {});

}  // namespace ckptd
