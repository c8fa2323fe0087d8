#pragma once

#include "libclient/peers/part_finder.hpp"
#include "libclient/peers/rounds.hpp"
#include "libclient/session/room.hpp"

namespace ckptd {

// What the opening of a run has found out about the job's nodes.
struct JobNodes {
  Topology topology;
  protocol::PeerConfig config;  // rank 0's
  Transport transport;          // may be empty
  std::shared_ptr<Threads> threads;
  std::function<std::unique_ptr<Session>(std::uint32_t owner, const protocol::AttemptKey& attempt)>
      connect_guest;
};

// A rank's dealings with other nodes, and with the other rings on its own, as the trainer's threads see them.
// A job on one node with an ordinary directory has no thread here, and sends nothing.
class Peers {
 public:
  using Timeout = std::optional<double>;

  // All ranks make it together.
  Peers(std::shared_ptr<Disk> disk, Session& session, const Group& group, JobNodes nodes, bool has_remote,
        std::function<void()> on_wait);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers() { stop(); }

  [[nodiscard]] const Topology& topology() const { return nodes_.topology; }
  [[nodiscard]] bool own_disks() const { return context_.own_disks(); }
  // False for a job on several nodes that has no transport.
  [[nodiscard]] bool sees_all_nodes() const { return topology().nodes() == 1 || messenger_.is_connected(); }
  // What the nodes held when the run was opened.
  [[nodiscard]] const Inventory& at_opening() const { return at_opening_; }

  // ---- For saves

  [[nodiscard]] Room::Duty duty() const;
  // Whether a snapshot's slot is to wait for the other nodes, should it go to disk.
  [[nodiscard]] bool settles_snapshots() const { return own_disks() && !rounds_->has_ended(); }
  void on_saved(const CheckpointId& id, std::uint64_t sequence);
  // Whether a save that waits for the copies to free a slot should go on waiting. True at most once a second.
  [[nodiscard]] bool shows_progress();
  // Passes on what has gone wrong in the background. It throws if no step can become durable any more.
  void report(const Warn& warn);

  // ---- For restores. All ranks call the first together.

  Inventory survey(bool with_metadata = false);
  std::unique_ptr<PartFinder> find_parts(KnownStep step);
  // For a step that some rank took from another ring than its own.
  void on_restored(const CheckpointId& id);

  // ---- Waits

  // Until the newest snapshot has its copies, and all nodes have written what is owed.
  void flush(Timeout timeout);
  // These are for a job whose nodes have disks of their own. The first returns whether it has become durable.
  bool wait_until_durable(const Ticket& ticket, Timeout timeout, std::optional<double> stall_s = {});
  void wait_for_uploads();
  [[nodiscard]] std::vector<CheckpointInfo> history() const;
  [[nodiscard]] std::optional<CheckpointInfo> info_of(const CheckpointId& id) const;
  void remove(const std::vector<CheckpointId>& ids) { rounds_->remove(ids); }

  // `together` lets the other ranks' threads end in good order too. Unless `copies_are_needed`, a newer state
  // is durable, and their memory is freed.
  void close(bool together, bool copies_are_needed);
  // Ends its threads, and leaves all as a crash would. The rank's own session may be shut after either.
  void stop();

 private:
  using Test = std::function<bool(const Rounds::State&)>;

  // Returns false if the rounds end first.
  bool wait(const Test& is_over, std::string_view what, Timeout timeout, std::optional<double> stall_s = {});
  [[noreturn]] void throw_rounds_ended() const;

  const Group& group_;
  const std::function<void()> on_wait_;
  JobNodes nodes_;
  Messenger messenger_;
  std::atomic<std::uint64_t> progress_ = 0;
  Mutex mutex_;
  std::vector<std::string> warnings_ CKPTD_GUARDED_BY(mutex_);
  bool has_reported_end_ CKPTD_GUARDED_BY(mutex_) = false;
  struct {
    std::uint64_t count = 0;
    double changed_at_s = 0;
    double asked_at_s = 0;
  } seen_progress_ CKPTD_GUARDED_BY(mutex_);
  PeerContext context_;
  Conversation conversation_;
  std::uint32_t stale_attempt_;
  Inventory on_remote_;  // on rank 0, when the run was opened
  Inventory at_opening_;
  PartServer server_;
  std::unique_ptr<Rounds> rounds_;
};

}  // namespace ckptd
