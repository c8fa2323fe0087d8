#pragma once

// What /proc says of other processes.

#include <cstdint>
#include <optional>
#include <string>

namespace ckptd::cli {

// A field of /proc/PID/status, or an empty string.
std::string process_status(std::int64_t pid, std::string_view field);
// Empty when the process is gone, and 0 when it has no parent here.
std::optional<std::int64_t> parent_of_process(std::int64_t pid);

}  // namespace ckptd::cli
