#pragma once

// All that the library asks of a GPU. The CUDA driver is loaded on first use.

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace ckptd::cuda {

// For the threads of the host, which have a device current.
int device_of(const void* device_memory);
std::string bus_id(int device);

// Pins a range of host memory piece by piece, so that copies go straight to it. Where the driver refuses,
// they still work, only slower. Threads may share it.
class Pins {
 public:
  explicit Pins(std::span<std::byte> memory) : memory_(memory) {}
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins();

  // `device` is any that this process uses. Returns false when nothing was left to pin.
  bool pin_next(int device) { return pin_next(device, memory_.data() + memory_.size()); }
  void pin_through(int device, const std::byte* end);

 private:
  bool pin_next(int device, const std::byte* end);

  const std::span<std::byte> memory_;
  std::mutex mutex_;
  std::size_t tried_bytes_ = 0;
  int device_ = 0;
  std::vector<void*> pieces_;
};

// Memory of the library's own on each device, kept from one use to the next.
class Spare {
 public:
  Spare() = default;
  Spare(const Spare&) = delete;
  Spare& operator=(const Spare&) = delete;
  ~Spare() { clear(); }

  // Null when the device has no room. It may free what an earlier call gave for that device.
  std::byte* get(int device, std::size_t size_bytes);
  void clear() noexcept;

 private:
  std::map<int, std::span<std::byte>> blocks_;
};

// A batch of copies, on a side stream of each device. They follow all the work that was queued there, on any
// stream, when the device joined, so that no kernel still writes what is read. Threads may share it.
class Copies {
 public:
  // Who waits for that work. Before CUDA 12.5 it is always the host.
  enum class Waiter : std::uint8_t { host, device };

  explicit Copies(Waiter waiter = Waiter::host) : waiter_(waiter) {}
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;
  ~Copies();

  // A copy does this itself, if it has not been done.
  void join(int device) { lane_of(device); }

  // Both sides of these three stay in use until the end of `finish`. `pins` covers the host's side, if given.
  void download(int device, std::span<std::byte> to, const std::byte* from, Pins* pins = nullptr);
  void upload(int device, std::byte* to, std::span<const std::byte> from, Pins& pins);
  void duplicate(int device, std::span<std::byte> to, const std::byte* from);
  // `from` is free again on return. It needs Waiter::host.
  void upload(int device, std::byte* to, std::span<const std::byte> from);

  // Makes all later work on the devices wait for the copies so far, so their sources may then be changed.
  void hold_back_devices();
  void finish();

 private:
  struct Lane {
    void* stream = nullptr;
    void* event = nullptr;
  };
  Lane lane_of(int device);

  const Waiter waiter_;
  std::mutex mutex_;
  std::map<int, Lane> lanes_;
};

}  // namespace ckptd::cuda
