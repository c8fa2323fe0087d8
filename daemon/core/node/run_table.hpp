#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "daemon/core/run/run.hpp"

namespace ckptd {

// Owns the daemon's runs: one for each ring, so one for each rank.
class RunTable {
 public:
  RunTable(const Services& services, DiskShare& share) : services_(services), share_(share) {}

  // The run that has this rank's ring, or else a new one.
  Run& find_or_add(const Opening& opening);
  // Throws when the ring is of no use, and then adds nothing.
  void recover(KeptRing kept, const Config& daemon_config);
  void erase(const Run& run);

  // In a fixed order, in which a job's ranks follow each other.
  [[nodiscard]] std::vector<Run*> all() const;
  [[nodiscard]] std::vector<Run*> in(const DirectoryId& directory) const;
  // Null when it has none.
  [[nodiscard]] Run* owned_by(const Peer& peer) const;
  // The directories in which some rank is still taking back its lease. Their other ranks must pause, or they
  // would take that one for lost.
  [[nodiscard]] std::set<DirectoryId> recovering() const;

 private:
  const Services& services_;
  DiskShare& share_;
  std::map<std::uint64_t, std::unique_ptr<Run>> runs_;  // by ring key
};

}  // namespace ckptd
