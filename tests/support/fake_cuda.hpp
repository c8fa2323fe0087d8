#pragma once

// Controls a stand-in for libcuda.so.1. Its device pointers fault when the CPU touches them. Queued work
// happens only when something waits for it, so a missing wait shows as wrong bytes.
//
// As NVIDIA documents them: a wait on a whole context includes every stream, and spoils any graph that is
// being recorded; so may freeing and unregistering wait; and a copy to pageable memory blocks.

#include <atomic>
#include <cstddef>
#include <span>
#include <vector>

#include "ckptd/export.h"

namespace fake_cuda {

struct Switches {
  std::atomic<bool> refuse_pinning = false;
  std::atomic<bool> refuse_memory = false;
  std::atomic<bool> fail_copies = false;
  std::atomic<bool> fail_downloads = false;
  std::atomic<bool> old_driver = false;           // without events for a whole context
  std::atomic<bool> stall_other_threads = false;  // their waits for an event do not end
};

struct Counts {
  std::size_t pinned_ranges = 0;
  std::size_t own_allocations = 0;  // the library's, not yet freed
  std::size_t streams_and_events = 0;
  std::size_t uploaded_bytes = 0;
  // These count only the thread that called `reset`.
  std::size_t pin_calls = 0;
  std::size_t waits = 0;
  std::size_t unpinned_copies = 0;
  std::size_t deadlocks = 0;  // calls that would have blocked behind a collective
};

CKPTD_API void reset();
CKPTD_API Switches& switches();
CKPTD_API Counts counts();
// Lives until the process ends.
CKPTD_API std::byte* allocate(int device, std::span<const std::byte> content);
// What the allocation holds now.
CKPTD_API std::vector<std::byte> peek(const void* allocation);
// A kernel on the trainer's stream, which no copy waits for unless told to.
CKPTD_API void launch_fill(void* allocation, std::byte value);
// Runs that stream to its end.
CKPTD_API void run_kernels(int device);
// The handle of that stream.
CKPTD_API void* trainer_stream(int device);
// A collective that does not end before `end_collectives`: on the trainer's stream, or else on one of its
// own.
CKPTD_API void launch_collective(int device, bool on_trainer_stream);
CKPTD_API void end_collectives();
// The same choice of stream, for a graph. Ending it returns whether the graph is whole.
CKPTD_API void begin_graph(int device, bool on_trainer_stream);
CKPTD_API bool end_graph(int device);
CKPTD_API std::size_t contexts_on_this_thread();

}  // namespace fake_cuda
