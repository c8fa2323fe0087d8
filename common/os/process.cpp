#include "common/os/process.hpp"

#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <sstream>

#include "common/os/system.hpp"

namespace ckptd {
namespace {

constexpr long kPidfdOpen = 434;  // SYS_pidfd_open, since Linux 5.3, which a wheel's headers predate

std::string boot_id() {
  std::string id = read_system_file("/proc/sys/kernel/random/boot_id");
  return id.substr(0, id.find('\n'));
}

std::uint64_t own_pid_namespace() {
  struct stat info {};
  return ::stat("/proc/self/ns/pid", &info) == 0 ? info.st_ino : 0;
}

std::string stat_of_process(const std::string& process) {
  return read_system_file(cat("/proc/", process, "/stat"));
}

// Empty for a process that is gone or a zombie.
std::optional<std::uint64_t> start_ticks_in(const std::string& stat) {
  const std::size_t name_end = stat.rfind(')');
  if (name_end == std::string::npos) return std::nullopt;
  std::istringstream fields(stat.substr(name_end + 1));
  std::string field;
  fields >> field;
  if (field == "Z" || field == "X") return std::nullopt;
  constexpr int kFieldsBetweenStateAndStart = 18;
  for (int i = 0; i < kFieldsBetweenStateAndStart; ++i) fields >> field;
  std::uint64_t ticks = 0;
  fields >> ticks;
  return ticks;
}

std::optional<std::uint64_t> start_ticks_of(const std::string& process) {
  return start_ticks_in(stat_of_process(process));
}

}  // namespace

ProcessId ProcessId::self() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return {host.data(), boot_id(), own_pid_namespace(), ::getpid(), start_ticks_of("self").value_or(0)};
}

bool ProcessId::on_this_node() const { return !boot.empty() && boot == boot_id(); }

std::optional<bool> ProcessId::alive() const {
  if (!on_this_node() || pid_namespace == 0 || pid_namespace != own_pid_namespace()) return std::nullopt;
  // A container that shows its host's /proc numbers the processes in another way.
  if (start_ticks_of(std::to_string(::getpid())) != start_ticks_of("self")) return std::nullopt;
  const std::string stat = stat_of_process(std::to_string(pid));
  // A file that is there but cannot be read, as for lack of descriptors, does not show a death.
  if (stat.empty() && ::access(cat("/proc/", pid).c_str(), F_OK) == 0) return std::nullopt;
  return start_ticks_in(stat) == start_ticks;
}

std::string ProcessId::describe() const { return cat("process ", pid, " on ", in_quotes(host)); }

Fd open_own_pidfd() { return Fd(static_cast<int>(::syscall(kPidfdOpen, ::getpid(), 0))); }

}  // namespace ckptd
