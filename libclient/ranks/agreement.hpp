#pragma once

#include <deque>
#include <optional>

#include "libclient/ranks/group.hpp"
#include "libclient/session/session.hpp"

namespace ckptd {

// Keeps the ranks' rings in step. Each save starts one reduction, and the next call takes its result, by when
// training has long brought every rank past that save. So nothing blocks, and all ranks decide alike.
class Agreement {
 public:
  struct Result {
    std::int64_t step;
    bool whole;  // every rank captured it, and it is now the floor
    Cause cause;
    Group::Values extra;  // the greatest of each that was proposed
  };

  // Finds the newest snapshot that an earlier attempt left in every rank's ring, and makes that the floor.
  Agreement(const Group& group, Session& session);
  [[nodiscard]] bool has_floor() const { return !whole_.empty(); }

  // What a rank tells the others besides. Of each, they all learn the greatest.
  struct Outlook {
    Cause wish = Cause::none;      // why it wants a snapshot on disk, which it could not take
    std::int64_t restriction = 0;  // on the saves that nobody has asked for
  };
  // The job's, as of the last reduction.
  [[nodiscard]] const Outlook& outlook() const { return outlook_; }

  // After a save. `sequence` is 0 when it captured nothing.
  void propose(const CheckpointId& id, std::uint64_t sequence, const Outlook& own,
               const Group::Values& extra);
  [[nodiscard]] std::optional<std::int64_t> proposed_step() const;
  bool finishes_soon() { return !proposal_ || Group::ends_soon(proposal_->round); }
  // Waits for the last proposal, if that is still open. What any rank owes, and all still hold, is then owed
  // here too. Throws when the ranks saved different steps.
  std::optional<Result> finish_proposal();

  // Whether, when they were last asked, any rank needed a snapshot or all could afford one. Since the answer
  // comes a step late, each says what it can afford then: without a save in between, and with one.
  bool wants_snapshot(std::int64_t step, const Outlook& own, bool affordable, bool affordable_again);

 private:
  struct Proposal {
    std::int64_t step;
    std::vector<std::uint64_t> sequences;  // the new snapshot's, then those of `whole_`
    Group::Round round;
  };

  const Group& group_;
  Session& session_;
  std::deque<std::uint64_t> whole_;  // the last few that all ranks captured, newest first
  std::optional<Proposal> proposal_;
  Outlook outlook_;

  std::optional<Group::Round> wishes_;
  std::optional<std::int64_t> asked_step_;
  bool wanted_ = false;
  bool saved_since_asked_ = false;
};

}  // namespace ckptd
