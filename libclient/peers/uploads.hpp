#pragma once

#include "libclient/peers/inventory.hpp"

namespace ckptd {

// Brings the remote up to date where nodes have disks of their own. All nodes upload their shares of one
// checkpoint, then rank 0 applies the remote's retention, and so on. Left to themselves, nodes of different
// speeds might never upload the same step. For the thread of the rounds.
class Uploads {
 public:
  struct Poll {
    bool is_busy = false;
    std::optional<protocol::Failure> failure;
    CKPTD_FIELDS(is_busy, failure)
    void add(const Poll& other);
  };

  Uploads(const PeerContext& context, Retention retention)
      : context_(context), retention_(std::move(retention)), task_(context.threads) {}

  [[nodiscard]] Poll poll() const {
    return {task_.is_running(), stage_ == Stage::idle ? std::nullopt : task_.failure()};
  }
  // Takes the result of what has ended, and starts what comes next. After a failure it pauses, unless the
  // upload `is_awaited`.
  void advance(const Poll& all, Inventory& history, bool is_awaited);
  void stop() { task_.stop(); }

  // The checkpoints that the remote is to get, newest first.
  [[nodiscard]] std::vector<CheckpointId> backlog(const Inventory& history) const;
  [[nodiscard]] std::optional<CheckpointId> under_way() const {
    return stage_ == Stage::uploading ? std::optional(id_) : std::nullopt;
  }
  [[nodiscard]] bool is_idle() const { return stage_ == Stage::idle && !must_prune_; }
  [[nodiscard]] std::uint64_t failures() const { return failures_; }
  [[nodiscard]] const std::optional<protocol::Failure>& failure() const { return failure_; }

 private:
  enum class Stage : std::uint8_t { idle, uploading, pruning };

  void on_ended(const std::optional<protocol::Failure>& failure, Inventory& history);
  void start_upload(const KnownStep& step);
  void start_pruning(Inventory& history);
  void start(Stage stage, std::function<void()> work);

  const PeerContext& context_;
  Retention retention_;
  // These are alike on all ranks.
  Stage stage_ = Stage::idle;
  CheckpointId id_;
  bool must_prune_ = false;
  std::set<CheckpointId> damaged_;
  std::uint64_t failures_ = 0;
  int failures_in_a_row_ = 0;
  std::optional<protocol::Failure> failure_;
  std::atomic<bool> is_awaited_ = false;
  Task task_;
};

}  // namespace ckptd
