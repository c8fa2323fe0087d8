#pragma once

#include <string>

#include "common/fd.hpp"
#include "daemon/core/config.hpp"

namespace ckptd {

struct ServerOptions {
  std::string socket_path;
  bool exit_when_idle = false;
};

// Serves until it is stopped. Returns the exit status, which is 1 if it had to give up a snapshot.
int serve(Fd listener, const Config& config, const ServerOptions& options);

}  // namespace ckptd
