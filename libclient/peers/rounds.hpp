#pragma once

// The thread with which each rank works for the other nodes. All ranks go through the same rounds: they add
// up what each has to say, and then all do the one thing that follows from the sum. A round begins after each
// save, and several times a second in any case. Training never waits for one.

#include "libclient/peers/durability.hpp"

namespace ckptd {

class Rounds {
 public:
  // What the rounds have come to, for the trainer's threads.
  struct State {
    std::uint64_t rounds = 0;
    std::uint64_t calm_rounds = 0;  // after which no snapshot was left to copy or to take up
    std::uint64_t calm_saves = 0;   // that all ranks had made before the last of those
    std::uint64_t progress = 0;     // of all daemons' writes and transfers
    bool is_copying = false;
    std::uint32_t awaited_rank = 0;  // the last for which the thread has waited
    // The rest is for a job whose nodes have disks of their own.
    std::shared_ptr<const Inventory> history;
    std::vector<CheckpointId> awaited;
    std::set<CheckpointId> agreed;
    std::optional<protocol::Failure> write_failure;
    bool is_recovering = true;
    bool is_uploading = false;
    std::uint64_t upload_failures = 0;
    std::optional<protocol::Failure> upload_failure;
  };

  // All ranks make it together. `history` is null where they share a disk.
  Rounds(const PeerContext& context, const Group& group, PartServer& server, Copier::ConnectGuest connect,
         const JobRetention& retention, const Inventory* history);
  ~Rounds() { stop(); }

  [[nodiscard]] Copier& copier() { return copier_; }
  void remove(const std::vector<CheckpointId>& ids);
  // While the result lives, rounds follow each other quickly on all ranks.
  [[nodiscard]] std::shared_ptr<const void> hurry();
  // Has all ranks' rounds end after the next.
  void leave();
  void stop();
  // For a job that saves on when the rounds have ended: they hold on to no slot.
  void let_go() const;

  template <class Read>
  auto read(Read read) const {
    const Lock lock(mutex_);
    return read(state_);
  }
  [[nodiscard]] bool has_ended() const { return !task_.is_running(); }
  [[nodiscard]] std::optional<protocol::Failure> failure() const { return task_.failure(); }

 private:
  struct Poll;

  void run();
  // Returns whether another round is to follow.
  bool play(const Poll& all);
  Poll poll();
  void pause_after(const Poll& all);
  template <class Change>
  void publish(Change change);
  void publish_durability(bool has_changed);
  void show_safe_step();

  const PeerContext& context_;
  PartServer& server_;
  Task task_;
  Conversation conversation_;
  Copier copier_;
  std::optional<Durability> durability_;
  std::atomic<int> waiters_ = 0;
  std::atomic<bool> has_news_ = false;
  std::atomic<bool> is_leaving_ = false;
  double changed_at_s_ = 0;
  CheckpointId safe_on_disk_;

  mutable Mutex mutex_;
  State state_ CKPTD_GUARDED_BY(mutex_);
  std::vector<CheckpointId> unwanted_ CKPTD_GUARDED_BY(mutex_);
};

}  // namespace ckptd
