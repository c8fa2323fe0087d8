#pragma once

// Slurm kills all that is left of a step as soon as the step's first process exits, and a shell exits at
// SIGTERM. So a `ckpt run` below a shell cannot hold its step open for the last write.

#include <sys/types.h>

#include <string>

namespace ckptd::cli {

struct SlurmShelter {
  pid_t step = 0;       // the `srun` of the daemon's own step, if one was started
  std::string warning;  // if the last snapshot is at risk all the same
};

// Below a batch script's shell, it starts the daemon as a job step of its own, which gets its own time to
// end.
SlurmShelter shelter_daemon_from_slurm();

// For when that step cannot be had, or has ended.
std::string unsheltered_warning(const std::string& cause);

}  // namespace ckptd::cli
