#pragma once

// Retention usually follows a commit. On a full disk no commit comes, so there it has to go first.

#include <functional>

#include "daemon/core/upkeep/deleter.hpp"

namespace ckptd {

// Runs `work`. If that finds the disk full, and `free_space` says that it has freed some, runs it once more.
void retry_with_room(const std::function<void()>& work, const std::function<bool()>& free_space);

// The same for work that may run beside a write. It also frees space first, if the disk seems to lack room
// for another checkpoint like the newest: other ranks, which delete nothing, may be the ones to find it full.
void run_with_room(const std::function<void()>& work, const Deleter& deleter,
                   const std::function<bool()>& may_delete);

}  // namespace ckptd
