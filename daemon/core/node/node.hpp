#pragma once

#include <memory>
#include <vector>

#include "daemon/core/node/followers.hpp"
#include "daemon/core/node/memory_budget.hpp"
#include "daemon/core/node/neighbours.hpp"
#include "daemon/core/node/opener.hpp"
#include "daemon/core/node/run_table.hpp"
#include "daemon/core/node/shutdown.hpp"
#include "daemon/core/node/write_scheduler.hpp"

namespace ckptd {

// The daemon's core as the server, or a simulation, drives it. It answers the requests that concern the whole
// daemon, and passes all others to the connection's Run.
class Node {
 public:
  // `memory_bytes` is what the machine or the cgroup has in all.
  Node(Services services, Config config, std::uint64_t memory_bytes);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  // Open runs take the new settings too, except those of the ring, the triggers and the way of I/O.
  void reconfigure(Config config, std::uint64_t memory_bytes);
  // Takes over a ring that the last daemon kept. Throws when it is of no use.
  void recover(KeptRing kept);

  void handle(const std::shared_ptr<Peer>& peer, protocol::Message message);
  void on_gone(const Peer& peer);
  [[nodiscard]] bool owns_run(const Peer& peer) const { return runs_.owned_by(peer) != nullptr; }
  [[nodiscard]] bool is_follower(const Peer& peer) const { return followers_.knows(peer); }
  // The passing of time is an event too, which must come several times a second.
  void on_tick();
  // To be called after each event. It advances only the runs that this concerned, so that an event costs the
  // same at any number of ranks.
  void advance();

  // Persists and uploads every run's newest snapshot, after which `may_exit`. With `force`, failing writes
  // and all uploads are given up.
  void stop(bool force);
  [[nodiscard]] bool is_stopping() const { return shutdown_.has_begun(); }
  [[nodiscard]] bool is_forced() const { return shutdown_.is_forced(); }
  [[nodiscard]] bool may_exit() const { return !opener_.is_working() && shutdown_.is_complete(); }
  // Whether exiting would lose nothing and disturb no one.
  [[nodiscard]] bool is_idle() const;
  // Whether exiting would lose a snapshot that no trainer can hand to the next daemon.
  [[nodiscard]] bool has_unwritten() const;
  [[nodiscard]] Value status() const;

 private:
  void advance_all();
  void advance_runs(const std::vector<Run*>& runs, const std::set<DirectoryId>& paused);
  void dispatch(protocol::Message message, const Reply& reply);
  void stop_when_persisted(bool force, const Reply& reply);
  [[nodiscard]] std::vector<Run*> runs_named_by(const protocol::Message& message) const;

  Services services_;
  Config config_;
  DiskShare share_;
  RunTable runs_{services_, share_};
  RunOpener opener_{services_, runs_};
  MemoryBudget budget_{services_, runs_};
  Neighbours neighbours_{runs_};
  Followers followers_{services_, runs_};
  Shutdown shutdown_{runs_};
  WriteScheduler scheduler_{runs_, shutdown_, share_};
  bool all_are_touched_ = false;
  std::uint64_t write_progress_ = 0;  // of all runs, as of the last tick
};

}  // namespace ckptd
