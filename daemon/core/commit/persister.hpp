#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <set>
#include "daemon/core/base/config.hpp"
#include "daemon/core/base/disk_share.hpp"
#include "daemon/core/base/ring.hpp"
#include "daemon/core/commit/joint_queue.hpp"
#include "store/history/archive.hpp"

namespace ckptd {

// Writes one rank's owed snapshots, oldest first, and applies retention after each. It retries until they are
// durable.
class Persister {
 public:
  struct Target {
    std::shared_ptr<Disk> disk;
    std::shared_ptr<Archive> archive;
    Config config;
    std::uint32_t attempt =
        0;  // the newest that this daemon began; once that is superseded, nothing is deleted
    std::string label;
    std::uint32_t rank = 0;
    std::uint32_t first_attempt = 0;  // of the newest trainer
    // Takes what a remote still needs out of retention's plan. It runs on the write's thread.
    std::function<void(const Target&, const History&, std::vector<CheckpointId>&)> spare;
  };
  enum class Until : std::uint8_t {
    durable,
    tidy,       // retention is over too
    delivered,  // or left to the other ranks
    stalled,    // tidy, or held up by other ranks that make no progress
  };
  using Outcome = std::function<void(const std::optional<protocol::Failure>&)>;

  // `tell` gets the Committed and WriteFailed events.
  Persister(const Services& services, DiskShare& share, Ring& ring, std::function<void(protocol::Body)> tell)
      : joint(services, ring), services_(services), share_(share), ring_(ring), tell_(std::move(tell)) {}

  Target target;
  JointQueue joint;
  std::function<void(const CheckpointId&)> on_commit;  // once for each checkpoint, on rank 0

  // Rank 0 counts whole checkpoints; the others count only their failures.
  struct Totals {
    std::uint64_t writes = 0;
    std::uint64_t failures = 0;
    std::uint64_t raw_bytes = 0;
    std::uint64_t written_bytes = 0;
    double write_s = 0;
    double last_bytes_per_s = 0;
  } totals;

  // The next snapshot to write, unless a write is under way or a failure is being waited out.
  [[nodiscard]] std::optional<SlotView> next() const;
  void start(const SlotView& snapshot);
  // Looks at the ring again, to follow its urgency and to answer those who wait.
  void advance();
  // Calls back once nothing up to `sequence` is owed, or with the next failure.
  void when_settled(std::uint64_t sequence, Until until, Outcome outcome);
  // Removes them as soon as no write is under way, and any upload that needs them is over. Only rank 0
  // deletes.
  void remove(const std::vector<CheckpointId>& ids);
  // Applies retention again, as soon as no write is under way.
  void retain();
  // Stops owing what cannot be written, if a later attempt has a checkpoint.
  void give_up_superseded();

  [[nodiscard]] bool is_writing() const { return turn_ != nullptr; }
  [[nodiscard]] bool owes(std::uint64_t up_to_sequence = UINT64_MAX, Until until = Until::durable) const;
  // Those of the owed snapshots that other ranks have a part in.
  [[nodiscard]] std::set<std::uint32_t> joint_attempts() const;
  [[nodiscard]] bool is_urgent() const;
  [[nodiscard]] const std::optional<protocol::Failure>& failure() const { return failure_; }
  [[nodiscard]] std::uint64_t progress() const { return progress_; }
  [[nodiscard]] double last_turn_at_s() const { return last_turn_at_s_; }
  [[nodiscard]] double write_s() const { return write_s_; }  // 0 until one has been measured
  // The newest snapshot known to be durable.
  std::optional<SnapshotHeader> durable;

 private:
  struct Result;
  struct Waiter {
    std::uint64_t sequence;
    Until until;
    Outcome outcome;
  };
  static void write(const Target& target, const Slot& slot, const SlotState& terms, WritePacer& turn,
                    Result& result);
  static void write_jointly(const Target& target, const Snapshot& snapshot, WritePacer& turn, Result& result);
  void on_written(Slot& slot, const SlotState& terms, const Result& result);
  void on_given_up(Slot& slot, const SlotState& terms, const Result& result);
  void on_committed(Slot& slot, const SlotState& terms, const Result& result);
  void on_failed(Slot& slot, const SlotState& terms, const Result& result, const protocol::Failure& failure);
  void tidy_up();

  const Services& services_;
  DiskShare& share_;
  Ring& ring_;
  std::function<void(protocol::Body)> tell_;
  std::unique_ptr<WritePacer> turn_;
  std::vector<Waiter> waiters_;
  std::set<CheckpointId> unwanted_;
  std::set<CheckpointId> spared_;  // unwanted too, once they are uploaded
  std::optional<protocol::Failure> failure_;
  std::uint32_t committed_attempt_ = 0;  // the newest on disk, as of the last failure
  int failures_in_a_row_ = 0;
  bool retention_due_ = false;
  double retry_at_s_ = 0;
  double last_turn_at_s_ = 0;
  double write_s_ = 0;
  std::atomic<std::uint64_t> progress_ = 0;
};

}  // namespace ckptd
