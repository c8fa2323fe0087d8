#pragma once

#include <optional>

#include "store/commit/joint.hpp"
#include "store/history/archive.hpp"

namespace ckptd {

// Takes one rank's snapshot through a joint commit, and decides when to give that up. Rank 0 watches the rank
// that it waits for; the others watch only rank 0, for as long as that is there. For one thread at a time.
class JointWrite {
 public:
  // What the core knows, as of one call.
  struct Situation {
    Terms terms;
    double now_s = 0;
    double wall_s = 0;
    bool trainer_is_here = false;
    bool leaving = false;             // the daemon is to exit, and cannot wait long for other ranks
    bool another_goes_first = false;  // one at a time and in order, so that each is the parent of the next
    bool newer_pending = false;
    bool newer_whole = false;  // a newer one is durable, or offered by all
  };

  JointWrite(std::shared_ptr<Disk> disk, const SnapshotHeader& header)
      : disk_(disk), header_(header), commit_(std::move(disk), header) {}

  // Whether `advance` has anything to do. It moves no tensor data.
  bool is_ready(const Situation& situation) { return next_step(situation) != Step::wait; }
  // Does all that can be done without waiting for another rank.
  CommitState advance(const Situation& situation, const Snapshot& snapshot, const WriteOptions& options,
                      Pacer& pacer, const std::function<Archive::Access()>& lock);

  [[nodiscard]] bool is_assigned() const { return assigned_; }
  [[nodiscard]] bool has_delivered() const { return commit_.has_delivered(); }
  // Whether the awaited ranks have got on since this was last asked.
  bool take_news() { return std::exchange(news_, false); }
  [[nodiscard]] const std::string& why_given_up() const { return why_given_up_; }

 private:
  enum class Step : std::uint8_t { wait, offer, assign, deliver, commit, give_up, settle };

  Step next_step(const Situation& situation);
  Step before_delivery(const Situation& situation);
  Step after_delivery(const Situation& situation);
  Step watch_leader(const Situation& situation);
  Step watch(std::uint32_t rank, const std::string& awaited, const Situation& situation);
  bool is_gone(std::uint32_t rank, const Situation& situation);
  void call(const Situation& situation);

  std::shared_ptr<Disk> disk_;
  SnapshotHeader header_;
  JointCommit commit_;
  CommitState state_ = CommitState::open;
  bool assigned_ = false;
  bool may_be_last_ = true;
  bool leader_gone_ = false;
  bool news_ = false;
  std::optional<double> began_at_s_;
  std::optional<double> leaving_at_s_;
  std::optional<double> called_at_s_;
  std::optional<double> watched_at_s_;
  std::pair<std::uint32_t, std::uint64_t> seen_{};  // the awaited rank and its progress
  std::string why_given_up_ = "some rank could not deliver its part";
};

}  // namespace ckptd
