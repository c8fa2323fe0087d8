#pragma once

// Controls a stand-in for libcuda.so.1. Its device pointers fault when the CPU touches them, and its
// asynchronous work happens only when its device is synchronised.

#include <cstddef>
#include <span>
#include <vector>

#include "ckptd/export.h"

namespace fake_cuda {

struct Switches {
  bool refuse_pinning = false;
  bool fail_copies = false;
};

CKPTD_API Switches& switches();
// Lives until the process ends.
CKPTD_API std::byte* allocate(int device, std::span<const std::byte> content);
// What the allocation holds now.
CKPTD_API std::vector<std::byte> peek(const void* allocation);
// A kernel on a stream of its own, which no copy waits for.
CKPTD_API void launch_fill(void* allocation, std::byte value);
CKPTD_API std::size_t pinned_ranges();
CKPTD_API std::size_t contexts_on_this_thread();

}  // namespace fake_cuda
