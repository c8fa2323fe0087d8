#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "daemon/core/base/run_target.hpp"
#include "store/commit/joint.hpp"

namespace ckptd {

// Takes one rank's snapshot through the steps of a joint commit, and decides when to give that up. The leader
// watches the lease of the rank that it waits for. The others watch only the leader's, until that is gone.
// Its methods block on the disk, and are for one thread at a time.
class JointWrite {
 public:
  // The rank that makes the assignment.
  static constexpr std::uint32_t kLeader = 0;

  // What the core knows, as of one call.
  struct Situation {
    Terms terms;
    double now_s = 0;
    double wall_s = 0;
    bool trainer_is_here = false;     // the trainer that captured the snapshot still has the run open
    bool leaving = false;             // the daemon is to exit, and cannot wait long for other ranks
    bool another_goes_first = false;  // snapshots are assigned in order, so each is the next one's parent
    bool newer_pending = false;       // a newer snapshot is owed
    bool newer_whole = false;         // a newer one is durable, or offered by all
  };

  JointWrite(std::shared_ptr<Disk> disk, const SnapshotHeader& header,
             std::shared_ptr<JointCache> cache = std::make_shared<JointCache>())
      : disk_(disk), header_(header), commit_(std::move(disk), header, std::move(cache)) {}

  // Whether `advance` has anything to do. It moves no tensor data.
  bool has_work(const Situation& situation) { return next_step(situation) != Step::wait; }
  // Does all that can be done without waiting for another rank.
  CommitState advance(const Situation& situation, const ChunkSource& source, const RunTarget& target,
                      Pacer& pacer);

  // Null unless it is committed.
  std::shared_ptr<const JointCache::Committed> read_committed() { return commit_.read_committed(); }
  [[nodiscard]] bool is_assigned() const { return assigned_; }
  [[nodiscard]] bool has_delivered() const { return commit_.has_delivered(); }
  // Whether the awaited ranks have advanced since this was last asked.
  bool take_progress() { return std::exchange(saw_progress_, false); }
  [[nodiscard]] const std::string& why_given_up() const { return why_given_up_; }
  // Whether this rank's bytes could not be had.
  [[nodiscard]] bool is_lost() const { return is_lost_; }

 private:
  enum class Step : std::uint8_t { wait, offer, assign, deliver, commit, give_up, clean_up };

  [[nodiscard]] bool is_leader() const { return header_.rank == kLeader; }
  Step next_step(const Situation& situation);
  Step before_delivery(const Situation& situation);
  Step after_delivery(const Situation& situation);
  Step watch_leader(const Situation& situation);
  Step watch(std::uint32_t rank, const std::string& awaited, const Situation& situation);
  bool is_gone(std::uint32_t rank, const Situation& situation);
  void request_persist(const Situation& situation);

  std::shared_ptr<Disk> disk_;
  SnapshotHeader header_;
  JointCommit commit_;
  CommitState state_ = CommitState::open;
  bool assigned_ = false;
  bool may_be_last_ = true;   // until it has once found another rank's part missing
  bool leader_gone_ = false;  // it delivered and left, so this rank watches the others itself
  bool saw_progress_ = false;
  bool is_lost_ = false;
  std::optional<double> began_at_s_;
  std::optional<double> offer_began_at_s_;
  std::optional<double> offered_by_s_;
  std::optional<double> leaving_at_s_;
  std::optional<double> requested_at_s_;
  std::optional<double> watched_at_s_;
  std::pair<std::uint32_t, std::uint64_t> seen_{};  // the awaited rank and its progress
  std::string why_given_up_ = "some rank could not deliver its part";
};

}  // namespace ckptd
