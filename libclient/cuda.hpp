#pragma once

// Copies to and from CUDA memory, through a driver that is loaded on first use.

#include <cstddef>
#include <mutex>
#include <set>
#include <span>
#include <vector>

namespace ckptd::cuda {

// Pins host memory for as long as it lives, so that copies go straight to it. Where the driver refuses, they
// still work, only slower.
class Registration {
 public:
  // `device_memory` is any pointer on a device that this process uses.
  Registration(std::span<std::byte> memory, const void* device_memory);
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration();

 private:
  int device_;
  std::vector<void*> pieces_;
};

// A batch of copies. The first on each device waits for all the work queued there, on any stream, so that no
// kernel still writes what is read. Threads may share it.
class Copies {
 public:
  Copies() = default;
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;
  ~Copies();

  // `to` is filled by the end of `finish`.
  void download(std::span<std::byte> to, const std::byte* from);
  // `from` is free again on return.
  void upload(std::byte* to, std::span<const std::byte> from);
  void finish();

 private:
  int join(const void* device_memory);

  std::mutex mutex_;
  std::set<int> devices_;
};

}  // namespace ckptd::cuda
