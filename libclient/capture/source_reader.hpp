#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "libclient/capture/layout.hpp"

namespace ckptd {

// Host memory in which threads look at chunks that cannot be read where they lie, one chunk each.
class Scratch {
 public:
  explicit Scratch(unsigned workers) : memory_(workers * kChunkBytes) {}
  // Its last owner does not wait for it to be unpinned.
  static std::shared_ptr<Scratch> make(unsigned workers);

  std::span<std::byte> of(unsigned worker) {
    return std::span(memory_).subspan(worker * kChunkBytes, kChunkBytes);
  }
  cuda::Pins& pins() { return pins_; }

 private:
  std::vector<std::byte> memory_;
  cuda::Pins pins_{memory_};
};

// Reads single chunks of a state that is being saved, wherever its tensors lie, and waits for each.
class SourceReader {
 public:
  SourceReader(const SlotLayout& layout, double device_timeout_s)
      : layout_(layout),
        timeout_s_(device_timeout_s),
        device_(cuda::Copies::Waiter::host, device_timeout_s) {}

  // Where the chunk lies, if that is in one piece on the host. Otherwise it is empty.
  [[nodiscard]] std::span<const std::byte> in_place(const ChunkPlace& place) const;
  // Waits for the work queued for the array, and returns its GPU. Only the trainer's own thread can ask the
  // driver which that is.
  int follow(std::size_t array);
  // `pins` covers `to`. Other threads may call it at once, for arrays on the host and for those without gaps
  // that have been followed.
  void copy(const ChunkPlace& place, std::byte* to, cuda::Pins& pins);

 private:
  const SlotLayout& layout_;
  const double timeout_s_;
  cuda::Copies device_;
  std::unordered_map<std::size_t, int> followed_;
  std::optional<std::size_t> staged_array_;  // the last with gaps on a GPU, which came to the host whole
  std::vector<std::byte> staged_;
};

}  // namespace ckptd
