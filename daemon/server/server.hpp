#pragma once

#include <string>

#include "common/os/fd.hpp"
#include "daemon/core/base/config.hpp"
#include "daemon/server/systemd.hpp"

namespace ckptd {

struct ServerOptions {
  std::string socket_path;
  std::string config_file;  // empty: the system's and the user's
  bool exit_when_idle = false;
  bool activated = false;  // the socket is systemd's, and outlives the daemon
};

// Serves until it is stopped. Returns the exit status, which is 1 if it had to give up a snapshot.
// `inheritance` holds the listener, even one that systemd did not pass.
int serve(systemd::Inheritance inheritance, const Config& config, const ServerOptions& options);

// Tells a client why it is not served.
void refuse_connection(const Fd& socket, const std::string& why);

}  // namespace ckptd
