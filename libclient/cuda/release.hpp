#pragma once

// The driver may finish all of a device's queued work before it unregisters or frees memory, and a collective
// that waits for a lost rank never finishes. So those calls are made on a thread that nobody has to wait for.

#include <functional>

namespace ckptd::cuda {

// They run in the order given. `release` must not throw.
void release_later(std::function<void()> release);
// Returns once all have run, or after a moment.
void wait_for_releases();
// While this is on, none is begun. A blocked one could hold the driver's locks against the process's exit.
void postpone_releases(bool postpone);

}  // namespace ckptd::cuda
