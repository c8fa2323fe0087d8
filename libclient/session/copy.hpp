#pragma once

// What capturing and restoring share in moving bytes.

#include <functional>
#include <vector>

#include "common/ipc/slot.hpp"
#include "common/state/strides.hpp"
#include "libclient/cuda/copies.hpp"
#include "store/format/manifest.hpp"

namespace ckptd {

// A slot as a trainer maps it.
class ClientSlot : public Slot {
 public:
  // Its last owner does not wait for it to be unpinned.
  static std::shared_ptr<ClientSlot> map(Fd memory);

  cuda::Pins pins{memory().bytes()};

 private:
  explicit ClientSlot(Fd fd) : Slot(SharedMemory(std::move(fd))) {}
};

// Where the next array goes when `used_bytes` of a slot are taken. Large ones are aligned for direct I/O.
std::uint64_t next_offset(std::uint64_t used_bytes, std::uint64_t size_bytes);

// Large copies bypass the cache, and need simd::stream_fence before another thread reads them.
void copy_bytes(std::byte* to, std::span<const std::byte> from);

// Visits them on threads that follow the NUMA node of `slot_data`, and fences each thread's copies. `threads`
// is 0 to choose by the number of cores.
void for_each_in_parallel(const std::vector<ChunkPlace>& places, std::span<const std::byte> slot_data,
                          unsigned threads, const std::function<void(const ChunkPlace&)>& visit);

// All the device memory that a tensor with gaps touches, brought to the host.
std::vector<std::byte> download_extent(const Tensor& tensor, const Strided& strided,
                                       double timeout_s = cuda::Copies::kDefaultTimeout_s);

// The indices of the arrays that hold a NaN or an infinity, in order.
std::vector<std::uint32_t> find_nonfinite(const Snapshot& snapshot, unsigned threads);

}  // namespace ckptd
