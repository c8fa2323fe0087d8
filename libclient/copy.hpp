#pragma once

// Moves bytes between tensors, wherever they live, and the arrays of a snapshot.

#include <memory>
#include <vector>

#include "common/boxes.hpp"
#include "common/slot.hpp"
#include "common/tree_codec.hpp"
#include "libclient/cuda.hpp"
#include "store/manifest.hpp"

namespace ckptd {

// A slot as a trainer maps it.
class ClientSlot : public Slot {
 public:
  using Slot::Slot;
  void pin_for(const void* device_memory) {
    if (!registration_) registration_.emplace(payload(), device_memory);
  }

 private:
  std::optional<cuda::Registration> registration_;
};

// Where the next array goes when `used_bytes` of a slot are taken. Large ones are aligned for direct I/O.
std::uint64_t next_offset(std::uint64_t used_bytes, std::uint64_t size_bytes);

// Copies each array's source to its `slot_offset`. A null source is there already.
// `threads` is 0 to choose by the number of cores.
void capture_arrays(const std::vector<Array>& arrays, const std::vector<const Tensor*>& sources,
                    ClientSlot& slot, unsigned threads);

struct Fill {
  std::size_t array;
  Tensor target;
  std::optional<Box> window;  // the part of the array that it gets, unless that is all
};

// Hands the chunks of a snapshot to the tensors that want them.
class Filler {
 public:
  Filler(const std::vector<Array>& arrays, const std::vector<Fill>& fills);

  [[nodiscard]] bool wants(const ChunkPlace& place) const;
  // Threads may deliver different chunks at once.
  void deliver(const ChunkPlace& place, std::span<const std::byte> chunk);
  void deliver_all(std::span<const std::byte> slot_data, unsigned threads);
  void finish();

 private:
  struct Target {
    const Tensor* tensor;
    Strided strided;
    std::vector<std::byte> staged;  // for device memory with gaps
    std::optional<Window> window;
  };
  const std::vector<Array>& arrays_;
  std::vector<std::vector<Target>> targets_;
  cuda::Copies device_;
};

}  // namespace ckptd
