#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "common/os/fd.hpp"
#include "daemon/core/base/config.hpp"
#include "store/history/archive.hpp"

namespace ckptd {

// What a rank's daemon does for the whole job, beyond writing its own part. The way of committing decides
// (daemon/core/commit/committer.hpp), so that nothing else needs to ask which rank it serves.
struct Duties {
  // It begins the directory's attempts, writes run.json, and counts and announces the commits.
  bool leads_job = false;
  // It removes checkpoints from the run's directory, and scrubs it.
  bool maintains_directory = false;
  // The rest follows from those and the ring's placement.
  bool writes = true;  // a copy in memory does not, and takes no lease
  bool runs_timer = false;
  bool mirrors = false;          // to the remote
  bool plans_retention = false;  // where nodes have disks of their own, the job does
};

// Where one rank's snapshots go, and under which settings. A Run sets it at each opening, and the Run's parts
// only read it. Background work takes a copy.
struct RunTarget {
  std::shared_ptr<Disk> disk;
  std::shared_ptr<Archive> archive;
  std::shared_ptr<const Fd> directory;
  Config config;
  Duties duties;
  std::string path;       // as the trainer opened it; `disk` knows where it is now
  std::string uuid;       // empty for a ring that was recovered without its trainer
  std::string id;         // the trainer's, or else run.json's
  std::string remote_id;  // the trainer's, or else empty: a remote needs an id that the user chose
  std::string label;      // names the run and the rank in messages
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  // The attempt in whose name retention deletes. Once a later one exists, nothing is deleted.
  std::uint32_t deleting_attempt = 0;
  // The attempt with which the newest trainer began. Failures of earlier ones are not reported to it.
  std::uint32_t first_attempt = 0;
  protocol::Placement place;

  [[nodiscard]] bool is_copy() const { return place.role != protocol::Role::own; }
  [[nodiscard]] std::uint32_t rank_in_job() const {
    return place.job_size != 0 ? place.node_ranks[rank] : rank;
  }
  [[nodiscard]] bool has_other_ranks() const { return world_size > 1; }
  // Blocks, so it is for background work.
  [[nodiscard]] Archive::Access lock_archive() const { return archive->lock(config.client.timeout_s); }
};

}  // namespace ckptd
