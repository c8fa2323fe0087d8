#pragma once

#include <memory>
#include <optional>

#include "ckptd/checkpointer.hpp"
#include "libclient/session/session.hpp"

namespace ckptd {

// Where this handle stands in its run's history: what it has restored, offered and captured. It does no I/O.
class Timeline {
 public:
  // `last_sequence` is that of the newest snapshot that an earlier trainer left in the ring.
  explicit Timeline(std::uint64_t last_sequence) : last_sequence_(last_sequence) {}

  // What a restore returned. It is alike on all ranks.
  struct Reading {
    CheckpointId id;
    CheckpointId newest_listed;  // in the run
    bool is_whole;               // no part of the state was left out
    bool named_no_step;
  };
  // Reading an earlier state does not go back to it. Only `go_back_for` does.
  void on_restored(const Reading& reading);
  // The trainer is at this step. If that continues an earlier state which it has read, and not the newest,
  // the next snapshot will begin a new attempt. Returns true the first time.
  bool go_back_for(std::int64_t step);
  // Goes back to a state that has been restored, whatever the next step is. The snapshots so far are dropped.
  void roll_back_to(const CheckpointId& id);
  // The attempt to which a snapshot of this step would belong, given the one that is open.
  [[nodiscard]] std::uint32_t attempt_at(std::int64_t step, std::uint32_t open) const {
    return transition_to(step) > Transition::begin ? open + 1 : open;
  }
  // The last snapshot that was given an id, unless training has gone back since.
  [[nodiscard]] std::optional<CheckpointId> last_saved() const {
    return is_going_back_ || has_rolled_back_ ? std::nullopt : last_id_;
  }

  // The state that the next snapshot descends from, as far as restores have shown.
  [[nodiscard]] std::optional<CheckpointId> parent() const {
    return is_going_back_ && earlier_ ? earlier_->id : resumed_;
  }
  // Before the first save: the state that the job has taken up. A look at part of an old one does not count.
  [[nodiscard]] const std::optional<CheckpointId>& resumed() const { return resumed_; }
  [[nodiscard]] bool has_restored_or_saved() const { return head_.has_value(); }

  // What must happen before a snapshot of this step can be given its id.
  enum class Transition : std::uint8_t {
    none,
    begin,               // the first save of this handle
    back_after_restore,  // these two start a new attempt
    back_to_lower_step,
  };
  [[nodiscard]] Transition transition_to(std::int64_t step) const;
  [[nodiscard]] std::uint32_t last_attempt() const { return last_id_ ? last_id_->attempt : 0; }
  CheckpointId assign_id(std::uint32_t attempt, std::int64_t step);
  [[nodiscard]] std::uint64_t next_sequence() const { return last_sequence_ + 1; }
  [[nodiscard]] std::uint64_t last_sequence() const { return last_sequence_; }

  // The schedule counts from this step. Setting it returns the one before.
  [[nodiscard]] std::optional<std::int64_t> previous_step() const { return previous_step_; }
  std::optional<std::int64_t> set_previous_step(std::optional<std::int64_t> step) {
    return std::exchange(previous_step_, step);
  }

  void on_offered(std::int64_t step) { uncaptured_step_ = step; }
  void on_captured(std::shared_ptr<Ticket> ticket, SaveOptions options);
  // With several ranks, one of these follows each save.
  void on_whole() { newest_whole_ = newest_; }
  void on_skipped_by_some_rank(std::int64_t step);

  // Both are null before the first. `newest_whole` is for several ranks.
  [[nodiscard]] const std::shared_ptr<Ticket>& newest() const { return newest_; }
  [[nodiscard]] const std::shared_ptr<Ticket>& newest_whole() const { return newest_whole_; }
  [[nodiscard]] const SaveOptions& newest_options() const { return newest_options_; }
  // A step that was offered after `newest`, and not captured.
  [[nodiscard]] std::optional<std::int64_t> uncaptured_step() const { return uncaptured_step_; }

 private:
  std::optional<CheckpointId> resumed_;
  std::optional<CheckpointId> last_id_;  // that this handle gave out
  std::optional<CheckpointId> head_;     // that, or before the first save, the run's newest
  std::optional<Reading> earlier_;       // than `head_`, and nothing was saved since
  bool is_going_back_ = false;           // to `earlier_`
  bool has_rolled_back_ = false;         // and nothing was saved since
  std::uint64_t last_sequence_;
  std::optional<std::int64_t> previous_step_;
  std::shared_ptr<Ticket> newest_;
  std::shared_ptr<Ticket> newest_whole_;
  SaveOptions newest_options_;
  std::optional<std::int64_t> uncaptured_step_;
};

}  // namespace ckptd
