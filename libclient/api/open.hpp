#pragma once

// How the ranks of a job open a run. All of them call either function together.

#include "libclient/api/client.hpp"

namespace ckptd {

// What a binding knows beyond the public options.
struct HostInfo {
  std::string daemon_program;           // empty: look for it
  std::optional<double> job_timeout_s;  // of the job's own collectives
  // In place of Options::transport, for one that is worth making only if the job needs it. All ranks call it.
  std::function<Transport()> connect_transport;
};

std::shared_ptr<Client> open_client(const std::filesystem::path& directory, Options options,
                                    const HostInfo& host = {});

// A rank's ways to its daemon and to the other nodes.
struct Surroundings {
  std::function<protocol::Introduced(const protocol::Inquire&)> inquire;
  std::function<std::unique_ptr<Session>(protocol::Open)> connect;  // it lives as long as the run is open
  std::function<Transport()> connect_transport;
  std::shared_ptr<Threads> threads = std::make_shared<Threads>();
  // Throws unless so many ranks can commit together in the directory.
  std::function<void(std::uint32_t ranks)> check_file_system = [](std::uint32_t) {};
};

// The part of that which follows the opening of the directory.
std::shared_ptr<Client> join_attempt(std::shared_ptr<Disk> disk, Group group, protocol::Open request,
                                     Options options, const Surroundings& around);

}  // namespace ckptd
