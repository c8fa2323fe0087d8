#pragma once

#include <map>
#include <memory>
#include <set>

#include "daemon/core/run/run.hpp"

namespace ckptd {

// All the runs of one daemon, and what they share: the memory budget and the disk.
class Node {
 public:
  // `memory_bytes` is what the machine or the cgroup has in all.
  Node(Services services, Config config, std::uint64_t memory_bytes);

  // Open runs take the new settings too, except those of the ring, the triggers and the way of I/O.
  void reconfigure(Config config, std::uint64_t memory_bytes);
  // Takes over a ring that the last daemon kept. Throws when it is of no use.
  void recover(KeptRing kept);

  void handle(const std::shared_ptr<Peer>& peer, protocol::Message message);
  void on_gone(const Peer& peer);
  [[nodiscard]] bool owns_run(const Peer& peer) const { return run_of(peer) != nullptr; }
  // To be called after each event, and several times a second.
  void advance();

  // Persists and uploads every run's newest snapshot, after which `may_exit`. With `force`, failing writes
  // and all uploads are given up.
  void stop(bool force);
  [[nodiscard]] bool is_stopping() const { return stopping_; }
  [[nodiscard]] bool is_forced() const { return forced_; }
  [[nodiscard]] bool may_exit() const;
  // Whether exiting would lose nothing and disturb no one.
  [[nodiscard]] bool is_idle() const;
  [[nodiscard]] bool has_unwritten() const;
  [[nodiscard]] Value status() const;

 private:
  void dispatch(protocol::Message message, const Reply& reply);
  void open(protocol::Open request, std::vector<Fd> fds, const Reply& reply);
  void reserve(Run& run, std::uint64_t need_bytes);
  bool try_grant(Run& run, std::uint32_t slots, std::uint64_t slot_bytes);
  [[noreturn]] void refuse_reservation(const Run& run, std::uint64_t slot_bytes) const;
  void persist(const std::vector<Run*>& runs, Cause cause, const Persister::Outcome& outcome);
  void start_writes();
  void expire_rings();
  void advance_stop();
  [[nodiscard]] Config config_of_known(const protocol::Open& request) const;
  [[nodiscard]] std::set<DirectoryId> recovering() const;
  [[nodiscard]] std::uint64_t owed_at_stop(const Run& run) const;
  [[nodiscard]] std::uint64_t owed_limit(const Run& run) const;
  [[nodiscard]] std::vector<Run*> runs_in(const std::vector<Fd>& directory) const;
  [[nodiscard]] Run* run_of(const Peer& peer) const;
  [[nodiscard]] std::uint64_t charged_bytes() const;

  Services services_;
  Config config_;
  std::uint64_t memory_bytes_ = 0;
  std::uint64_t budget_bytes_ = 0;
  double memory_checked_at_s_ = 0;
  DiskShare share_;
  std::map<std::uint64_t, std::unique_ptr<Run>> runs_;  // by ring key
  std::set<const Peer*> opening_;
  Greeter greeter_;
  bool stopping_ = false;
  bool forced_ = false;
  std::map<const Run*, std::uint64_t> newest_at_stop_;
};

}  // namespace ckptd
