#pragma once

// What the core needs from outside. The core itself runs on one thread and never blocks.

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "ckptd/value.hpp"
#include "common/ipc/protocol.hpp"
#include "common/os/system.hpp"
#include "daemon/core/base/siblings.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

using Work = std::function<void()>;
// Gets what the work threw, or null.
using Completion = std::function<void(const std::exception_ptr&)>;
// Ends a wait for the disk or the remote. The failure is empty when all went well.
using OnSettled = std::function<void(const std::optional<protocol::Failure>&)>;

struct CommitEvent;
struct KeptRing;

struct Services {
  // Runs the work on another thread, and then the completion on the core's.
  std::function<void(Work, Completion)> background;
  std::function<double()> now_s;   // monotonic
  std::function<double()> wall_s;  // background work may call this too
  std::function<std::shared_ptr<Disk>(Fd, std::string, const DiskOptions&)> open_disk;
  std::function<std::uint64_t()> available_memory_bytes;
  // Puts a ring where it outlives the daemon. Empty when there is no such place.
  std::function<void(const KeptRing&)> keep_ring;
  std::function<void(const CommitEvent&)> on_commit = [](const CommitEvent&) {};
  std::function<Dict()> about = [] { return Dict(); };  // the first fields of each status
  std::uint64_t node_id = 0;                            // these two are as in protocol::Introduced
  std::uint64_t host_id = 0;
  std::function<void(double)> sleep_s = sleep_seconds;  // for background work
  // These two come from the core itself, in the copy that each Run has.
  std::function<void()> advance_soon = [] {};  // has that Run advance after this event, whatever it concerns
  Sibling::Table* siblings = nullptr;
};

// The other end of a connection.
class Peer {
 public:
  virtual ~Peer() = default;
  virtual void send(protocol::Message message) = 0;  // does nothing once the peer is gone
  // Calls Node::on_gone when that process dies. `pidfd` may be empty.
  virtual void watch(const ProcessId& process, Fd pidfd) = 0;
  [[nodiscard]] virtual bool is_gone() const = 0;
};

// Where the answer to one request goes.
struct Reply {
  std::shared_ptr<Peer> peer;
  std::uint64_t request = 0;

  void operator()(protocol::Body body, std::vector<Fd> fds = {}) const {
    peer->send({request, std::move(body), std::move(fds)});
  }
  void done_or(const std::exception_ptr& error) const {
    error ? (*this)(protocol::failure_from(error)) : (*this)(protocol::Done{});
  }
  // A callback that answers with Done, or with the failure.
  [[nodiscard]] OnSettled when_settled() const {
    return [reply = *this](const std::optional<protocol::Failure>& failure) {
      failure ? reply(*failure) : reply(protocol::Done{});
    };
  }
};

}  // namespace ckptd
