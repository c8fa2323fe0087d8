#pragma once

#include <sys/types.h>

#include <string>

#include "common/os/fd.hpp"

namespace ckptd {

// CKPTD_SOCKET; else the user's systemd socket, if it exists; else one private to this container and Slurm
// job.
std::string daemon_socket_path();

// What takes a daemon that starts here down with it: "Slurm job 12", "its container", or nothing.
std::string enclosing_job();

// Empty when nobody listens at `path`. Throws when another user does. The socket does not block.
Fd connect_socket(const std::string& path);

// Replaces a socket at `path` that nobody serves. Only its owner can connect.
Fd listen_socket(const std::string& path);

// Creates the socket's directory, and refuses one in which another user could replace the socket.
void prepare_socket_directory(const std::string& path);

uid_t peer_uid(int socket);

}  // namespace ckptd
