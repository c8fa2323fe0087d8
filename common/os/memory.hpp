#pragma once

#include <cstdint>
#include <string>

namespace ckptd {

struct MemoryInfo {
  std::uint64_t total_bytes = 0;
  std::uint64_t available_bytes = 0;
};

// The machine's memory, or less where a cgroup of this process or above it sets a limit.
// `root` stands before /proc and /sys.
MemoryInfo read_memory_info(const std::string& root = "");

}  // namespace ckptd
