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

  // Finds room for as many snapshots as the run wants, or else for fewer, or else for a window to stream
  // through. It frees idle rings if it must. Throws only when that is no use, as for a loan.
  protocol::Grant make_room(const Run& run, const protocol::Demand& demand);
  // Frees the rings that have had no trainer for daemon.ring_lifetime, or sooner when memory runs short.
  void expire_rings();

  [[nodiscard]] std::uint64_t budget_bytes() const { return budget_bytes_; }
  [[nodiscard]] std::uint64_t reserved_bytes() const;

 private:
  // What the budget leaves each of the job's ranks that are about to ask for as much as this one.
  [[nodiscard]] std::optional<std::uint64_t> fair_share(const Run& run, bool with_copies = false) const;
  bool try_make_room(const Run& run, const protocol::Grant& grant);
  [[nodiscard]] protocol::Grant window_for(const Run& run, std::uint64_t slot_bytes) const;
  // Why that grant cannot be had, and what to do about it.
  [[nodiscard]] std::string explain(const Run& run, const protocol::Grant& grant) const;
  // Of the other runs that are not idle.
  [[nodiscard]] std::uint64_t taken_bytes(const Run& run) const;

  const Services& services_;
  const RunTable& runs_;
  std::uint64_t budget_bytes_ = 0;
  double least_free_bytes_ = 0;
  double ring_lifetime_s_ = 0;
  double checked_at_s_ = 0;
};

}  // namespace ckptd
