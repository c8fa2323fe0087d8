#pragma once

#include <memory>
#include <set>
#include <vector>

#include "daemon/core/node/run_table.hpp"

namespace ckptd {

// Takes a request to open a run as far as the Run that serves it: checks the request, finds out in the
// background which run the directory holds, and attaches the trainer to it.
class RunOpener {
 public:
  RunOpener(const Services& services, RunTable& runs) : services_(services), runs_(runs) {}

  // Throws when the request is faulty. Otherwise it, or the Run, replies later.
  void open(protocol::Open request, std::vector<Fd> fds, const Config& daemon_config, const Reply& reply);
  // Tells each trainer whose remote is still being read that this goes on, so that it does not time out. It
  // cancels the reading for those that have gone, or with `cancel_all` for all.
  void advance(bool cancel_all);
  [[nodiscard]] bool is_working() const { return !identifying_.empty(); }

 private:
  struct RemoteWait {
    std::shared_ptr<Peer> peer;
    std::weak_ptr<remote::Monitor> monitor;  // expires with the Opening
    std::uint64_t beats = 0;
  };

  void attach(Opening opening, const Reply& reply);

  const Services& services_;
  RunTable& runs_;
  std::set<const Peer*> identifying_;
  std::vector<RemoteWait> remote_waits_;
  double notified_at_s_ = 0;
};

}  // namespace ckptd
