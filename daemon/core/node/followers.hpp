#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/node/run_table.hpp"

namespace ckptd {

// Tells the processes that follow a run of its snapshots. Nothing here holds a slot, so the trainer and the
// memory budget never wait for a follower. docs/follow.md has the protocol.
class Followers {
 public:
  Followers(const Services& services, const RunTable& runs) : services_(services), runs_(runs) {}

  // Returns false for a message that is not a follower's.
  bool handle(const protocol::Message& message, const Reply& reply);
  [[nodiscard]] bool knows(const Peer& peer) const { return followers_.contains(&peer); }
  void on_gone(const Peer& peer);
  // These may have new snapshots.
  void on_news_of(const std::vector<Run*>& runs);
  // Ends the waits and the leases whose time is up.
  void on_tick();

 private:
  struct Follower {
    DirectoryId directory;
    protocol::Follow request;
    Reply reply;
    bool is_waiting = true;
    double until_s = 0;  // the end of its wait, and after that of its lease
    std::vector<SlotView> lease;
  };

  void follow(const protocol::Message& message, const Reply& reply);
  void lend(const Follower& follower, const protocol::Borrow& request, const Reply& reply) const;
  void serve(Follower& follower);
  void end_lease(Follower& follower);

  const Services& services_;
  const RunTable& runs_;
  std::map<const Peer*, Follower> followers_;
};

}  // namespace ckptd
