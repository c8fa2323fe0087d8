#include "common/os/numa.hpp"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <sstream>

#include "common/os/system.hpp"
#include "common/os/text.hpp"

namespace ckptd::numa {
namespace {

constexpr std::uint32_t kMostNodes = 1024;
using Mask = std::array<std::uint64_t, kMostNodes / 64>;
constexpr unsigned long kMaskBits = kMostNodes + 1;  // the kernel reads one bit fewer than it is told

// From a file such as "0-3,8".
std::set<unsigned> read_list(const std::string& path) {
  std::set<unsigned> numbers;
  std::istringstream text(read_system_file(path));
  for (unsigned first = 0; text >> first;) {
    unsigned last = first;
    if (text.get() == '-' && text >> last) text.ignore();
    for (unsigned number = first; number <= last && number < CPU_SETSIZE; ++number) numbers.insert(number);
  }
  return numbers;
}

std::set<unsigned> cpus_of(std::uint32_t node, const std::string& root) {
  return read_list(cat(root, "/sys/devices/system/node/node", node, "/cpulist"));
}

}  // namespace

std::set<unsigned> own_cpus() {
  std::set<unsigned> cpus;
  cpu_set_t set;
  if (::sched_getaffinity(0, sizeof set, &set) != 0) return cpus;
  for (unsigned cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.insert(cpu);
  }
  return cpus;
}

Node node_of_cpus(const std::set<unsigned>& cpus, const std::string& root) {
  for (const unsigned node : read_list(root + "/sys/devices/system/node/online")) {
    if (!cpus.empty() && std::ranges::includes(cpus_of(node, root), cpus)) return node;
  }
  return std::nullopt;
}

Node node_of_device(std::string bus_id, const std::string& root) {
  for (char& letter : bus_id) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  std::istringstream text(read_system_file(cat(root, "/sys/bus/pci/devices/", bus_id, "/numa_node")));
  int node = -1;
  return text >> node && node >= 0 ? Node(node) : std::nullopt;
}

void prefer(std::span<std::byte> memory, Node node) {
  if (!node || *node >= kMostNodes) return;
  Mask mask{};
  mask.at(*node / 64) = std::uint64_t{1} << (*node % 64);
  ::syscall(SYS_mbind, memory.data(), memory.size(), MPOL_PREFERRED, mask.data(), kMaskBits, 0U);
}

Node preferred_node(const void* memory) {
  int mode = MPOL_DEFAULT;
  Mask mask{};
  const long result = ::syscall(SYS_get_mempolicy, &mode, mask.data(), kMaskBits, memory, MPOL_F_ADDR);
  for (std::uint32_t word = 0; result == 0 && mode == MPOL_PREFERRED && word < mask.size(); ++word) {
    if (mask.at(word) != 0) return word * 64 + std::countr_zero(mask.at(word));
  }
  return std::nullopt;
}

void run_on(Node node) {
  if (!node) return;
  const auto own = own_cpus();
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const unsigned cpu : cpus_of(*node, "")) {
    if (own.contains(cpu)) CPU_SET(cpu, &set);
  }
  if (CPU_COUNT(&set) > 0) ::sched_setaffinity(0, sizeof set, &set);
}

}  // namespace ckptd::numa
