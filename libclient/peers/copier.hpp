#pragma once

// Keeps the job's snapshots on other nodes. The ranks copy one step at a time, all the same one:
//   1. each marks its snapshot as kept, hashes it, and offers the hashes to its keepers;
//   2. each keeper pulls the chunks that it lacks into a ring of its own daemon;
//   3. they agree on whether all have arrived. If so, that step becomes the *copied floor*: owners and
//   keepers
//      hold on to it, and let go of the one before.
//
// Without peers.copies, a keeper takes only what its own state lacks, and only if that is little. That is how
// a data-parallel job gets a lost rank's exact state back.

#include <deque>

#include "libclient/peers/guest.hpp"

namespace ckptd {

class Copier {
 public:
  // What the ranks tell each other in each round.
  struct Poll {
    std::vector<CheckpointId> held;  // by all, in order
    CheckpointId passed;             // all have saved or skipped the steps up to this one
    std::uint64_t saves = 0;         // the fewest that any has made
    CheckpointId floor;              // the newest that any keeper has confirmed
    CKPTD_FIELDS(held, passed, saves, floor)
    void add(const Poll& other);
  };
  using ConnectGuest = std::function<std::unique_ptr<Session>(std::uint32_t owner)>;

  Copier(const PeerContext& context, const Conversation& conversation, const Task& task, PartServer& server,
         ConnectGuest connect);
  // All ranks call it together, before the first round.
  void open_guests(const Group& group);

  // These are for the trainer's thread. `sequence` is 0 for a save that was skipped.
  void on_saved(const CheckpointId& id, std::uint64_t sequence);
  void on_restored(const CheckpointId& id);
  [[nodiscard]] std::uint64_t saves() const;
  // Ends a copy that is under way, and any later one.
  void give_up() { is_giving_up_ = true; }

  // The rest is for the thread of the rounds, or for after its end.
  Poll poll();
  void take_note(const Poll& all);
  // The step to copy next, if any is worth it. One that was missed gets a second try if it `is_awaited`.
  [[nodiscard]] std::optional<CheckpointId> choose(const Poll& all, bool is_awaited) const;
  // All ranks call it together. With a cause, the keepers write it to their disks too.
  void copy(const CheckpointId& id, const Terms& terms = {});
  // While a trainer waits, it may hash with as many threads as a capture has.
  void set_awaited(bool is_awaited) { is_awaited_ = is_awaited; }
  [[nodiscard]] const CheckpointId& floor() const { return floor_; }
  [[nodiscard]] std::vector<Session*> guest_sessions();
  // Unless they are needed, the daemon frees the copies, and the snapshots that were kept for them.
  void close(bool are_needed);
  void disconnect() { guests_.clear(); }
  void let_go() const { keep_only({}); }

 private:
  [[nodiscard]] bool is_sparing() const { return context_.config.copies == 0; }
  void find_partners();
  CopyOutcome follow_attempts(std::uint32_t attempt);
  CopyOutcome exchange(const CheckpointId& id, bool waits_for_room);
  void on_failed(const CopyOutcome& outcome);
  // Changes the `kept` mark of the rank's snapshot of that step, or of all the others.
  void set_kept(const CheckpointId& id, bool is_kept) const;
  void keep_only(const CheckpointId& id) const;

  const PeerContext& context_;
  const Conversation& conversation_;
  PartServer& server_;
  PartClient client_;
  ConnectGuest connect_;
  std::atomic<bool> is_giving_up_ = false;

  mutable Mutex mutex_;
  std::deque<std::pair<CheckpointId, std::uint64_t>> saved_
      CKPTD_GUARDED_BY(mutex_);  // with their sequence numbers
  CheckpointId passed_ CKPTD_GUARDED_BY(mutex_);
  std::uint64_t saves_ CKPTD_GUARDED_BY(mutex_) = 0;
  std::vector<protocol::AttemptKey> attempts_ CKPTD_GUARDED_BY(mutex_);
  CheckpointId restored_ CKPTD_GUARDED_BY(mutex_);

  // These are alike on all ranks.
  std::uint32_t distance_ = 1;  // to the keeper, without peers.copies
  CheckpointId floor_;
  CheckpointId tried_;
  CheckpointId missed_;
  std::uint64_t agreed_saves_ = 0;
  std::uint64_t pause_saves_ = 0;
  std::uint64_t resume_at_saves_ = 0;
  std::size_t followed_attempts_ = 0;
  std::set<CopyOutcome::Kind> warned_of_;

  bool is_awaited_ = false;
  std::vector<std::uint32_t> keepers_;
  std::list<Guest> guests_;
};

}  // namespace ckptd
