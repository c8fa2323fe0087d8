#pragma once

#include <optional>
#include <vector>

#include "common/state/boxes.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/session/copy.hpp"

namespace ckptd {

struct Fill {
  std::size_t array;
  Tensor target;              // if it is not `writable`, its chunks are only read, which checks those on disk
  std::optional<Box> window;  // the part of the array that it gets, unless that is all
};

// Hands the chunks of a snapshot to the tensors that want them.
class Filler {
 public:
  Filler(const std::vector<Array>& arrays, const std::vector<Fill>& fills);

  [[nodiscard]] bool wants(const ChunkPlace& place) const;
  // Threads may deliver different chunks at once. Returns whether it is finite, if that has shown on the way.
  ChunkRef::Known deliver(const ChunkPlace& place, std::span<const std::byte> chunk);
  // From a ring, which a GPU reads straight from.
  std::vector<ChunkRef::Known> deliver_all(const ChunkTable& chunks, unsigned threads);
  void finish();

 private:
  struct Target {
    const Tensor* tensor;
    Strided strided;
    std::vector<std::byte> staged;  // for device memory with gaps
    std::optional<Window> window;
    bool is_filled = false;
    int device = 0;
  };
  const std::vector<Array>& arrays_;
  std::vector<std::vector<Target>> targets_;
  cuda::Copies device_;
};

}  // namespace ckptd
