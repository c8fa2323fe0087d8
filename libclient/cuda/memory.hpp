#pragma once

// The memory that the driver holds for ckptd, on the host and on each device.

#include <atomic>
#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/os/mutex.hpp"

namespace ckptd::cuda {

// Some drivers refuse to register large ranges, and no copy may span two registrations. So both are cut into
// pieces, at fixed addresses. This is the size of the first.
std::size_t first_piece_bytes(std::span<const std::byte> memory);

// Pins a range of host memory piece by piece, so that copies go straight to it. Where the driver refuses,
// they still work, only slower. Threads may share it.
class Pins {
 public:
  explicit Pins(std::span<std::byte> memory) : memory_(memory) {}
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  // If `any`, this may block: see libclient/cuda/release.hpp. The memory must still be mapped.
  ~Pins();

  // `device` is any that this process uses. Returns false when nothing was left to pin.
  bool pin_next(int device) { return pin_next(device, memory_.data() + memory_.size()); }
  void pin_through(int device, const std::byte* end);

  [[nodiscard]] bool any() const;
  // The driver's reason, if it has refused a piece.
  [[nodiscard]] std::string refusal() const;

 private:
  bool pin_next(int device, const std::byte* end);

  const std::span<std::byte> memory_;
  mutable Mutex mutex_;
  std::size_t tried_bytes_ CKPTD_GUARDED_BY(mutex_) = 0;
  int device_ CKPTD_GUARDED_BY(mutex_) = 0;
  std::vector<void*> pieces_ CKPTD_GUARDED_BY(mutex_);
  // Atomic, so that asking for it does not wait for a piece to be pinned.
  std::atomic<int> refusal_ = 0;
};

// Room on each device for a second copy of the state, kept from one save to the next.
class DeviceBuffers {
 public:
  DeviceBuffers() = default;
  DeviceBuffers(const DeviceBuffers&) = delete;
  DeviceBuffers& operator=(const DeviceBuffers&) = delete;
  ~DeviceBuffers() { clear(); }

  // Null when the device has no room. It may free what an earlier call gave for that device.
  std::byte* get(int device, std::size_t size_bytes);
  void clear();

 private:
  std::map<int, std::span<std::byte>> blocks_;
};

}  // namespace ckptd::cuda
