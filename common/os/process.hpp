#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/os/fd.hpp"
#include "common/os/wire.hpp"

namespace ckptd {

// Names one process, for all time and on all machines.
struct ProcessId {
  std::string host;
  std::string boot;
  std::uint64_t pid_namespace = 0;
  std::int64_t pid = 0;
  std::uint64_t start_ticks = 0;
  CKPTD_FIELDS(host, boot, pid_namespace, pid, start_ticks)

  static ProcessId self();
  [[nodiscard]] bool on_this_node() const;
  // Empty when the process is on another node or in another container.
  [[nodiscard]] std::optional<bool> alive() const;
  [[nodiscard]] std::string describe() const;
};

// Becomes readable when this process dies. Empty on kernels before 5.3.
Fd open_own_pidfd();

}  // namespace ckptd
