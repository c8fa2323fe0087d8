#include "common/os/memory.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>

#include "common/os/system.hpp"
#include "common/os/text.hpp"

namespace ckptd {
namespace {

constexpr std::uint64_t kUnknownBytes = std::uint64_t{1} << 50;

struct CgroupFiles {
  const char* controller;  // as in /proc/self/cgroup
  const char* mount;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};
constexpr std::array kVersions{CgroupFiles{"::", "/sys/fs/cgroup", "/memory.max", "/memory.current", ""},
                               CgroupFiles{":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
                                           "/memory.usage_in_bytes", "total_"}};

std::uint64_t number(const std::string& text) { return std::strtoull(text.c_str(), nullptr, 10); }

std::uint64_t field(const std::string& text, const std::string& name) {
  const std::size_t at = cat('\n', text).find(cat('\n', name));
  return at == std::string::npos ? 0 : number(text.substr(at + name.size()));
}

void apply_limit(const std::string& directory, const CgroupFiles& files, MemoryInfo& info) {
  const std::uint64_t limit = number(read_system_file(directory + files.limit));
  if (limit == 0) return;  // no such file, or "max"
  const std::string stat = read_system_file(directory + "/memory.stat");
  const std::uint64_t cache = field(stat, cat(files.stat_prefix, "active_file ")) +
                              field(stat, cat(files.stat_prefix, "inactive_file "));
  const std::uint64_t usage = number(read_system_file(directory + files.usage));
  const std::uint64_t needed = usage - std::min(usage, cache);
  info.total_bytes = std::min(info.total_bytes, limit);
  info.available_bytes = std::min(info.available_bytes, limit - std::min(limit, needed));
}

}  // namespace

MemoryInfo read_memory_info(const std::string& root) {
  const std::string meminfo = read_system_file(root + "/proc/meminfo");
  MemoryInfo info{1024 * field(meminfo, "MemTotal:"), 1024 * field(meminfo, "MemAvailable:")};
  // Unreadable, as for lack of descriptors, it must not pass for a machine that has no memory left.
  if (meminfo.empty()) info.available_bytes = kUnknownBytes;
  std::istringstream groups(read_system_file(root + "/proc/self/cgroup"));
  for (std::string line; std::getline(groups, line);) {
    for (const CgroupFiles& files : kVersions) {
      const std::size_t at = line.find(cat(files.controller, '/'));
      if (at == std::string::npos) continue;
      for (std::string path = line.substr(line.find('/', at));; path.resize(path.rfind('/'))) {
        apply_limit(cat(root, files.mount, path), files, info);
        if (path.empty()) break;
      }
    }
  }
  return info;
}

}  // namespace ckptd
