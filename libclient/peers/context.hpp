#pragma once

#include "libclient/ranks/messages.hpp"
#include "libclient/ranks/threads.hpp"
#include "libclient/ranks/topology.hpp"
#include "libclient/session/session.hpp"
#include "libclient/session/warn.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

// What all work with other nodes needs. Any thread may use it.
struct PeerContext {
  std::shared_ptr<Disk> disk;
  Session& session;
  const Topology& topology;
  Messenger& messenger;
  Threads& threads;
  protocol::PeerConfig config;  // rank 0's, with no more copies than there are other nodes
  bool has_remote;
  Warn warn;                             // the caller hears of it at its next call
  std::atomic<std::uint64_t>& progress;  // counts up while this rank moves bytes

  [[nodiscard]] std::uint32_t rank() const { return messenger.rank(); }
  [[nodiscard]] bool own_disks() const { return !config.shares_disk; }
  [[nodiscard]] unsigned copy_threads() const { return session.opened().config.copy_threads; }
};

// Runs `work`, and returns the Error that it throws. Other ranks wait for this one, so it has to go on.
template <class Work>
std::optional<protocol::Failure> failure_in(Work work) {
  try {
    work();
    return std::nullopt;
  } catch (const LinkLost&) {
    throw;
  } catch (const Error& error) {
    return protocol::Failure{error.code(), error.what()};
  }
}

}  // namespace ckptd
