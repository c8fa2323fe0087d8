#pragma once

#include <cstdint>
#include <optional>

#include "daemon/core/node/run_table.hpp"

namespace ckptd {

// Decides how much memory each ring gets, and frees the rings of jobs that have gone.
class MemoryBudget {
 public:
  MemoryBudget(const Services& services, const RunTable& runs) : services_(services), runs_(runs) {}

  // `total_bytes` is what the machine or the cgroup has in all.
  void configure(const Config::Daemon& config, std::uint64_t total_bytes);

  // Finds room for as many slots of at least `need_bytes` as the run wants, or for at least two, and frees
  // idle rings if it must. Empty when the run's present grant will do. Throws when there is no room.
  std::optional<Ring::Grant> make_room(const Run& run, std::uint64_t need_bytes);
  // Frees the rings that have had no trainer for daemon.ring_lifetime, or sooner when memory runs short.
  void expire_rings();

  [[nodiscard]] std::uint64_t budget_bytes() const { return budget_bytes_; }
  [[nodiscard]] std::uint64_t reserved_bytes() const;

 private:
  bool try_make_room(const Run& run, const Ring::Grant& grant);
  [[noreturn]] void refuse(const Run& run, std::uint64_t slot_bytes) const;

  const Services& services_;
  const RunTable& runs_;
  std::uint64_t budget_bytes_ = 0;
  double least_free_bytes_ = 0;
  double ring_lifetime_s_ = 0;
  double checked_at_s_ = 0;
};

}  // namespace ckptd
