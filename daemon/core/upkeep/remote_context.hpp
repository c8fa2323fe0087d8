#pragma once

#include "daemon/core/base/run_target.hpp"
#include "remote/survey.hpp"

namespace ckptd {

// The way to a run's remote. Both arguments must outlive it.
inline remote::Context remote_context(const RunTarget& target, remote::Monitor& monitor) {
  return {target.disk,      target.directory->get(),  target.config.remote,
          target.remote_id, target.config.disk.umask, monitor};
}

}  // namespace ckptd
