#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <unordered_map>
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
  // All rings of one run, with the copies.
  [[nodiscard]] std::vector<Run*> rings_of(const DirectoryId& directory, const std::string& uuid) const;
  [[nodiscard]] std::vector<Run*> rings_beside(const Run& run) const {
    return rings_of(run.directory(), run.uuid());
  }
  // Its place in that order.
  [[nodiscard]] std::uint64_t key_of(const Run& run) const { return keys_.at(&run); }
  // Null when it has none.
  [[nodiscard]] Run* owned_by(const Peer& peer) const;
  // The directories in which some rank is still taking back its lease. Their other ranks must pause, or they
  // would take that one for lost.
  [[nodiscard]] std::set<DirectoryId> recovering() const;

  // Notes that an event has concerned the run. The end of its background work does so by itself.
  void touch(const Run& run) { touched_.insert(key_of(run)); }
  // Touches the next runs in turn: all of a few, and a share of many. The clock reaches each that way.
  void touch_next();
  // The runs touched since the last call, in order.
  std::vector<Run*> take_touched();

 private:
  struct Entry {
    Services services;
    std::unique_ptr<Run> run;
  };
  std::unique_ptr<Entry> make_entry(std::uint64_t key, const DirectoryId& directory,
                                    const protocol::Open& request);
  Run& add(std::uint64_t key, std::unique_ptr<Entry> entry);

  const Services& services_;
  DiskShare& share_;
  std::map<std::string, Sibling::Table> siblings_;        // by folder, since each commits by itself
  std::map<std::uint64_t, std::unique_ptr<Entry>> runs_;  // by ring key
  std::unordered_map<const Run*, std::uint64_t> keys_;
  std::set<std::uint64_t> touched_;
  std::uint64_t last_in_turn_ = 0;
  mutable std::unordered_map<const Peer*, std::uint64_t> likely_keys_;  // where each last had its run
};

}  // namespace ckptd
