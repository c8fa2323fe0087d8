#pragma once

// Requests to a daemon from outside any run. None of them starts one.

#include <functional>
#include <optional>
#include <string>

#include "ckptd/value.hpp"

namespace ckptd::admin {

// Empty when no daemon listens.
std::optional<Value> status();
// An empty `directory` means all runs. `on_wait` is called several times a second.
void persist(const std::string& directory, const std::function<void()>& on_wait = {});
// Frees a closed run's ring, if there is one.
void release_ring(const std::string& directory);
// Returns once the daemon has exited, or false when none listened.
bool stop(bool force, const std::function<void()>& on_wait = {});

}  // namespace ckptd::admin
