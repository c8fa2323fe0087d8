#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "daemon/core/base/disk_share.hpp"
#include "daemon/core/base/ring.hpp"
#include "daemon/core/base/run_target.hpp"
#include "daemon/core/base/trainer_link.hpp"
#include "daemon/core/commit/committers.hpp"
#include "daemon/core/commit/write_job.hpp"
#include "daemon/core/upkeep/pruner.hpp"
#include "store/format/journal.hpp"

namespace ckptd {

// Takes one ring's owed snapshots to the disk. It picks the next one, holds its slot while a Committer's work
// runs, retries after failures, and tells the trainer. The node decides when a write may start.
class Persister {
 public:
  // What a wait is for.
  enum class Until : std::uint8_t {
    durable,
    tidy,       // durable, and retention has freed its space
    delivered,  // durable, or left for the other ranks to commit
    stalled,    // tidy, or held up by other ranks that make no progress
  };
  // The rank that leads the job counts whole checkpoints. The others count only their failures.
  struct Totals {
    std::uint64_t writes = 0;
    std::uint64_t failures = 0;
    std::uint64_t raw_bytes = 0;
    std::uint64_t written_bytes = 0;
    double write_s = 0;
    double last_bytes_per_s = 0;
  };

  using OnCounted = std::function<void(const SnapshotHeader&, const Journal::Writes&)>;

  // `on_committed` is called whenever a write ends with its checkpoint in the history, and `on_counted` for
  // each checkpoint that goes into the totals.
  Persister(const Services& services, DiskShare& share, const Ring& ring, const RunTarget& target,
            const TrainerLink& trainer, Pruner& pruner, std::function<void()> on_committed,
            OnCounted on_counted);

  // Owes the floor and all snapshots above it. Returns the newest one's sequence number, or 0.
  std::uint64_t owe_newest(Cause cause);
  // Whether `start_write` has a snapshot to write. Not while it is busy, or waits to retry.
  [[nodiscard]] bool can_write() const { return next().has_value(); }
  void start_write();
  // Starts tidying if the pruner is due and no write is under way, and answers those whose wait is over.
  void settle();
  // The same, after following the other ranks.
  void advance(bool exiting);
  // Calls back once nothing up to `sequence` is owed, or with the next failure.
  void when_settled(std::uint64_t sequence, Until until, OnSettled on_settled);
  // Ends the pause after a failed write, since its cause may have gone.
  void retry_now() { retry_at_s_ = 0; }
  // Whether a write has found the lease's file gone since the last call.
  bool take_lease_loss() { return std::exchange(lease_was_lost_, false); }
  // Stops owing what cannot be written, if a later attempt has a checkpoint.
  void give_up_superseded();
  // Takes the newest checkpoint that was found on disk when the run was opened.
  void set_durable(const SnapshotHeader& header) { durable_ = header; }
  // Puts the newest durable step on the trainer's control page.
  void publish_durable() const;
  // Whether an exiting daemon is to upload the checkpoints that it still waits for.
  void set_uploads_at_exit(bool uploads) { exit_.uploads_commit = uploads; }

  [[nodiscard]] bool owes(std::uint64_t up_to_sequence = UINT64_MAX, Until until = Until::durable) const;
  // Whether it writes or tidies. Either counts as one of the daemon's concurrent writes.
  [[nodiscard]] bool is_busy() const { return stage_ != Stage::idle; }
  [[nodiscard]] bool is_working() const { return is_busy() || committers_.is_working(); }
  // The attempts whose other ranks count on this one.
  [[nodiscard]] std::set<std::uint32_t> awaited_attempts() const { return committers_.awaited_attempts(); }
  // The newest snapshot that is known to be durable.
  [[nodiscard]] const std::optional<SnapshotHeader>& durable() const { return durable_; }
  [[nodiscard]] CheckpointId durable_id() const { return durable_ ? durable_->id : CheckpointId{}; }
  [[nodiscard]] const std::optional<protocol::Failure>& failure() const { return failure_; }
  // Whether the last failure was that, so that no snapshot can ever be written.
  [[nodiscard]] bool found_run_deleted() const { return failure_ && found_run_deleted_; }
  [[nodiscard]] const Totals& totals() const { return totals_; }
  [[nodiscard]] std::uint64_t progress() const { return progress_; }
  [[nodiscard]] std::uint64_t others_progress() const { return committers_.others_progress(); }
  [[nodiscard]] double write_began_at_s() const { return write_began_at_s_; }
  // How long a checkpoint takes to write, smoothed. 0 until one has been measured.
  [[nodiscard]] double write_s() const { return write_s_; }

 private:
  // Tidying follows a write directly, or starts from `idle` on a request. It always ends in `idle`.
  enum class Stage : std::uint8_t { idle, writing, tidying };
  struct Waiter {
    std::uint64_t sequence;
    Until until;
    OnSettled on_settled;
  };

  [[nodiscard]] std::optional<SlotView> next() const;
  void enter(Stage stage);
  void tidy();
  [[nodiscard]] bool is_over(const Waiter& waiter) const;
  void fail_waiters();
  void forget(std::uint64_t sequence);

  void on_write_ended(const WriteJob& job, Committer& committer, const std::exception_ptr& error);
  void on_waiting(const WriteJob& job, Committer& committer);
  void on_given_up(const WriteJob& job);
  void on_committed(const WriteJob& job);
  void report_commit(const WriteJob& job, double took_s);
  void on_failed(const WriteJob& job, const protocol::Failure& failure);

  const Services& services_;
  DiskShare& share_;
  const Ring& ring_;
  const RunTarget& target_;
  const TrainerLink& trainer_;
  Pruner& pruner_;
  std::function<void()> on_committed_;
  OnCounted on_counted_;
  ExitPlan exit_;
  Committers committers_;

  Stage stage_ = Stage::idle;
  std::atomic<std::uint64_t> progress_ = 0;  // the pacer counts it up, on the write's threads
  std::optional<WritePacer> pacer_;          // set unless it is idle
  std::vector<Waiter> waiters_;

  std::optional<protocol::Failure> failure_;
  bool found_run_deleted_ = false;
  bool lease_was_lost_ = false;
  int failures_in_a_row_ = 0;
  double retry_at_s_ = 0;
  std::uint32_t newest_committed_attempt_ = 0;  // as of the last failure

  std::optional<SnapshotHeader> durable_;
  Totals totals_;
  double write_began_at_s_ = 0;
  double write_s_ = 0;
  std::map<std::uint64_t, double> earlier_writes_s_;  // by sequence number, where a commit takes several
};

}  // namespace ckptd
