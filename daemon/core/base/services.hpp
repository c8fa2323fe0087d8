#pragma once

// What the core needs from outside. The core itself runs on one thread and never blocks.

#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <string>

#include "ckptd/value.hpp"
#include "common/ipc/protocol.hpp"
#include "common/os/system.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

using Work = std::function<void()>;
using Completion = std::function<void(const std::exception_ptr&)>;

struct CommitEvent;
struct KeptRing;

struct Services {
  // Runs the work on another thread, and then the completion on the core's.
  std::function<void(Work, Completion)> background;
  std::function<double()> now_s;   // monotonic
  std::function<double()> wall_s;  // also called by background work, as is the next
  std::function<std::shared_ptr<Disk>(Fd, std::string, const DiskOptions&)> open_disk;
  std::function<std::uint64_t()> available_memory_bytes;
  // Puts a ring where it outlives the daemon. Empty when there is no such place.
  std::function<void(const KeptRing&)> keep_ring;
  std::function<void(const CommitEvent&)> on_commit = [](const CommitEvent&) {};
  std::function<Dict()> about = [] { return Dict(); };  // starts each status
  std::function<void(double)> sleep_s = sleep_seconds;  // for background work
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
};

// Background work, one piece at a time and in order. It must outlive its work.
class Strand {
 public:
  explicit Strand(const Services& services) : services_(services) {}

  void push(Work work, Completion completion) {
    queue_.emplace_back(std::move(work), std::move(completion));
    if (queue_.size() == 1) start();
  }
  [[nodiscard]] std::size_t size() const { return queue_.size(); }

 private:
  void start() {
    services_.background(std::move(queue_.front().first), [this](const std::exception_ptr& error) {
      const Completion completion = std::move(queue_.front().second);
      queue_.pop_front();
      if (!queue_.empty()) start();
      if (completion) completion(error);
    });
  }

  const Services& services_;
  std::deque<std::pair<Work, Completion>> queue_;
};

}  // namespace ckptd
