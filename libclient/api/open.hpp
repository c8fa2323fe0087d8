#pragma once

// How the ranks of a job open a run. All of them call either function together.

#include "libclient/api/client.hpp"

namespace ckptd {

// What a binding knows beyond the public options.
struct HostInfo {
  std::string daemon_program;           // empty: look for it
  std::optional<double> job_timeout_s;  // of the job's own collectives
};

std::shared_ptr<Client> open_client(const std::filesystem::path& directory, Options options,
                                    const HostInfo& host = {});

// The part of that which follows the opening of the directory.
std::shared_ptr<Client> join_attempt(std::shared_ptr<Disk> disk, Group group, protocol::Open request,
                                     Options options,
                                     const std::function<std::unique_ptr<Session>(protocol::Open)>& connect);

}  // namespace ckptd
