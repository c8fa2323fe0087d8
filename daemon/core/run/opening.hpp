#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "daemon/core/base/run_target.hpp"
#include "remote/rclone.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {

// A checked request to open a run, with what has been found out about that run.
struct Opening {
  protocol::Open request;
  Config config;
  Duties duties;
  std::vector<Fd> slots;  // that the trainer hands back
  std::shared_ptr<Disk> disk;
  RunFile file;
  DirectoryId directory;
  std::shared_ptr<const Fd> directory_fd;
  std::shared_ptr<const Fd> pidfd;           // may be null
  std::shared_ptr<remote::Monitor> monitor;  // set when the remote is to be read before the run opens
  std::optional<std::uint32_t> newest_remote_attempt;

  // What may be applied before the trainer has saved anything: the retention that the run has recorded,
  // changed by the keys that the trainer's own config sets. Empty if that sets none, since it may only want
  // to read.
  [[nodiscard]] std::optional<Retention> retention_asked_for() const;

  // Returns the remote's newest attempt. The first call blocks, and turns an empty directory into the
  // remote's run. `unwritten_attempt` is that of a snapshot which is only in memory so far.
  std::uint32_t read_remote(std::uint32_t unwritten_attempt = 0);
};

// Where in the run's directory that ring's snapshots go. Empty for the directory itself.
std::string folder_for(const protocol::Open& request);

// The daemon's config with the run's own on top, for a run that has been opened before. It never throws:
// another release may have accepted what this one refuses, and the snapshots must be written all the same.
Config config_of_known_run(const Config& daemon, const protocol::Open& request);

}  // namespace ckptd
