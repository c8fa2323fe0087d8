#pragma once

#include <map>
#include <memory>
#include <set>

#include "daemon/core/run.hpp"

namespace ckptd {

// All the runs of one daemon, and what they share: the memory budget and the disk.
class Node {
 public:
  // `memory_bytes` is what the machine or the cgroup has in all. `about` starts each status.
  Node(Services services, Config config, std::uint64_t memory_bytes, Dict about);

  void handle(const std::shared_ptr<Peer>& peer, protocol::Message message);
  void on_gone(const Peer& peer);
  [[nodiscard]] bool owns_run(const Peer& peer) const { return run_of(peer) != nullptr; }
  // To be called after each event, and several times a second.
  void advance();

  // Persists every run's newest snapshot, after which `may_exit`. With `force`, failing writes are given up.
  void stop(bool force);
  [[nodiscard]] bool is_stopping() const { return stopping_; }
  [[nodiscard]] bool may_exit() const;
  // Whether exiting would lose nothing and disturb no one.
  [[nodiscard]] bool is_idle() const;
  [[nodiscard]] bool has_unwritten() const;

 private:
  void dispatch(protocol::Message message, const Reply& reply);
  void open(protocol::Open request, std::vector<Fd> fds, const Reply& reply);
  void reserve(Run& run, std::uint64_t need_bytes);
  bool try_grant(Run& run, std::uint32_t slots, std::uint64_t slot_bytes);
  [[noreturn]] void refuse_reservation(const Run& run, std::uint64_t slot_bytes) const;
  void persist(const std::vector<Run*>& runs, Cause cause, const Persister::Outcome& outcome);
  void start_writes();
  [[nodiscard]] std::uint64_t owed_limit(const Run& run) const;
  [[nodiscard]] std::vector<Run*> runs_in(const std::vector<Fd>& directory) const;
  [[nodiscard]] Run* run_of(const Peer& peer) const;
  [[nodiscard]] std::uint64_t charged_bytes() const;
  [[nodiscard]] Value status() const;

  Services services_;
  Config config_;
  std::uint64_t budget_bytes_;
  Dict about_;
  DiskShare share_;
  std::map<std::uint64_t, std::unique_ptr<Run>> runs_;  // by ring key
  std::set<const Peer*> opening_;
  bool stopping_ = false;
  bool forced_ = false;
  std::map<const Run*, std::uint64_t> newest_at_stop_;
};

}  // namespace ckptd
