#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "daemon/core/node/run_table.hpp"
#include "daemon/core/node/shutdown.hpp"

namespace ckptd {

// Decides which runs may write now, and how fast they may all together.
class WriteScheduler {
 public:
  WriteScheduler(const RunTable& runs, const Shutdown& shutdown, DiskShare& share)
      : runs_(runs), shutdown_(shutdown), share_(share) {}

  void configure(const Config::Daemon& config);
  // Takes note of whether the run writes, or waits to. Call it whenever that may have changed.
  void update(Run& run, bool is_paused);
  // For a run that is about to be destroyed.
  void forget(const Run& run);
  [[nodiscard]] bool is_idle() const { return writing_.empty() && waiting_.empty(); }
  // Starts writes until daemon.concurrent_writes are under way, or one more for an emergency. Emergencies go
  // first, and then the run that has gone longest without starting a write.
  void start_writes();

 private:
  using Turn = std::tuple<bool, double, std::uint64_t>;  // is ordinary, began its last write, its key

  const RunTable& runs_;
  const Shutdown& shutdown_;
  DiskShare& share_;
  std::uint32_t concurrent_writes_ = 0;
  std::unordered_set<const Run*> writing_;
  std::map<Turn, Run*> waiting_;
  std::unordered_map<const Run*, Turn> turns_;  // of those waiting
};

}  // namespace ckptd
