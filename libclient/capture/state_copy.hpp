#pragma once

#include <vector>

#include "libclient/capture/capture_plan.hpp"

namespace ckptd {

// Copies a state's tensors into the ring, in two parts: what must be read at once, and what can wait.
class StateCopy {
 public:
  struct Options {
    unsigned threads = 0;  // 0: by the number of cores
    // Tensors that stay as they are until `finish` has returned.
    std::span<const Tensor> guarded;
    // If set, device tensors are first copied there, and can then wait too.
    cuda::DeviceBuffers* buffers = nullptr;
    double device_timeout_s = cuda::Copies::kDefaultTimeout_s;
  };

  // Starts to copy the chunks that the plan says to. If anything is left to wait, the sources that are not
  // guarded may change on return. Both must outlive this.
  StateCopy(const SlotLayout& layout, CapturePlan& plan, const Options& options);

  [[nodiscard]] bool can_wait() const { return !from_device_.empty() || !from_host_.empty(); }
  [[nodiscard]] bool waits_on_device() const { return !from_device_.empty(); }
  // Whether a device had no room for its buffer. Its tensors were copied at once.
  [[nodiscard]] bool lacked_room() const { return lacked_room_; }

  // Copies the rest. Any thread may call it.
  void finish();
  // See cuda::Copies.
  void give_up_in(double seconds) { device_.give_up_in(seconds); }
  [[nodiscard]] bool is_stuck() const { return device_.is_stuck(); }

 private:
  void start_on_devices(const std::vector<std::size_t>& unguarded, cuda::DeviceBuffers* buffers);
  void download(int device, std::size_t array, const std::byte* from);
  void gather_from_device(std::size_t array, const Strided& strided, double timeout_s);
  void hash_copy(const ChunkPlace& place);

  const SlotLayout& layout_;
  CapturePlan& plan_;
  unsigned threads_;
  std::vector<const std::byte*> waiting_;                 // where each array's bytes are, if it waits
  std::vector<std::pair<std::size_t, int>> from_device_;  // arrays, with their devices
  std::vector<ChunkPlace> from_host_;
  std::vector<ChunkPlace> hashed_on_device_;
  std::atomic<bool> has_broken_deal_ = false;
  bool lacked_room_ = false;
  cuda::Copies device_;
};

}  // namespace ckptd
