#pragma once

#include <cstdint>

#include "daemon/core/node/run_table.hpp"
#include "daemon/core/node/shutdown.hpp"

namespace ckptd {

// Decides which runs may write now, and how fast they may all together.
class WriteScheduler {
 public:
  WriteScheduler(const RunTable& runs, const Shutdown& shutdown, DiskShare& share)
      : runs_(runs), shutdown_(shutdown), share_(share) {}

  void configure(const Config::Daemon& config);
  // Starts writes until daemon.concurrent_writes are under way, or one more for an emergency. Emergencies go
  // first, and then the run that has gone longest without starting a write.
  void start_writes();

 private:
  const RunTable& runs_;
  const Shutdown& shutdown_;
  DiskShare& share_;
  std::uint32_t concurrent_writes_ = 0;
};

}  // namespace ckptd
