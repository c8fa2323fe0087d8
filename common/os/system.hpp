#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <thread>

#include "common/os/fd.hpp"

namespace ckptd {

double monotonic_seconds();
double wall_seconds();
void sleep_seconds(double seconds);
std::uint64_t random_u64();

// The cores that this process may run on.
unsigned usable_cores();

// A file from /proc or /sys, or an empty string.
std::string read_system_file(const std::string& path);

// Throws when the file cannot be read or is too large to be a config.
std::string read_config_file(const std::string& path);

Fd duplicate(int fd);

// Starts a thread with all signals blocked, so that the host's handlers stay on the host's threads.
std::thread start_thread(std::function<void()> body);

// Runs `body(worker)` on up to `threads` threads, worker 0 on the caller's, and rethrows the first exception.
// The workers must share their work out themselves, since the system may grant fewer threads.
void run_parallel(unsigned threads, const std::function<void(unsigned)>& body);

}  // namespace ckptd
