#pragma once

// The seam that hides how the ranks' parts become a checkpoint.
//
// To add a way, write one file that implements Committer and defines a function which returns its
// CommitterKind, as lone_committer.cpp does. Then name that function in the list in committers.cpp.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "daemon/core/base/ring.hpp"
#include "daemon/core/base/run_target.hpp"
#include "daemon/core/base/trainer_link.hpp"
#include "daemon/core/upkeep/deleter.hpp"
#include "store/chunks/chunk_source.hpp"
#include "store/commit/joint.hpp"

namespace ckptd {

// What one write came to. CommitState::open means that it has done what it can, and waits for other ranks.
struct CommitResult {
  CommitState state = CommitState::open;
  // These are set when it is committed.
  std::string record_summary;  // empty when it does not fit a message; the trainer then reads the record
  std::uint64_t raw_bytes = 0;
  std::uint64_t written_bytes = 0;
  bool regular = false;
  bool healthy = true;
  // Completes "it was given up, since".
  std::string why_given_up;
  bool is_lost = false;  // it was given up since its bytes cannot be had

  static CommitResult committed(const Entry& entry) {
    const Record& record = entry.record;
    std::string summary = record.summary().serialize();
    if (summary.size() > limits::kMessageBytes - kKiB) summary.clear();
    return {CommitState::committed, std::move(summary), record.raw_bytes,
            record.written_bytes,   !entry.temporary(), record.healthy};
  }
};

// What a write has to work with, on its own thread.
struct WriteContext {
  const ChunkSource& source;
  const RunTarget& target;
  const Deleter& deleter;
  Pacer& pacer;
};

// It runs in the background, never waits for another rank, and is tried again if it throws.
using CommitWork = std::function<CommitResult(const WriteContext&)>;

// How an exit of the daemon bears on commits that wait for other ranks.
struct ExitPlan {
  std::uint64_t owed_up_to = 0;  // the newest snapshot that became owed because the daemon is to exit
  bool uploads_commit = false;   // the daemon is to upload the checkpoint, so it stays longer to see it
};

// What a committer may use on the core's thread. All of it outlives the committer.
struct CommitterContext {
  const Services& services;
  const Ring& ring;
  const RunTarget& target;
  const TrainerLink& trainer;
  const ExitPlan& exit;
};

// One way to commit, for one rank's ring. Snapshots are named by their sequence numbers, and all methods run
// on the core's thread. The defaults fit a way in which no rank waits for another.
class Committer {
 public:
  // Where an owed snapshot stands in the ring's queue. By default the oldest goes first.
  struct Priority {
    bool blocks_other_ranks = false;  // it goes before all that do not
    bool replaceable = false;         // it goes after all that are not, and of several the newest goes first
  };

  virtual ~Committer() = default;

  // Empty while a write of this snapshot would have nothing to do.
  [[nodiscard]] virtual std::optional<Priority> priority(const SlotState& /*snapshot*/) const {
    return Priority{};
  }
  // Returns the next write of a snapshot that the caller holds.
  virtual CommitWork prepare_write(const SlotState& snapshot, const SnapshotHeader& header) = 0;
  // That write has ended with CommitState::open.
  virtual void on_waiting(std::uint64_t /*sequence*/) {}
  // The snapshot needs no further write. It may be one that this committer has never seen.
  virtual void forget(std::uint64_t /*sequence*/) {}

  // Follows the other ranks. Called after each event, and several times a second.
  virtual void advance(bool /*exiting*/) {}
  [[nodiscard]] virtual bool is_working() const { return false; }
  // Whether this rank has done its share, and an exiting daemon has waited long enough for the rest.
  [[nodiscard]] virtual bool is_left_to_others(std::uint64_t /*sequence*/) const { return false; }
  // Whether the snapshot waits for other ranks, which have made no progress lately.
  [[nodiscard]] virtual bool is_stalled(std::uint64_t /*sequence*/) const { return false; }
  // The attempts whose other ranks count on this one, and so watch its lease.
  [[nodiscard]] virtual std::set<std::uint32_t> awaited_attempts() const { return {}; }
  // Counts up while the ranks that this one waits for advance.
  [[nodiscard]] virtual std::uint64_t others_progress() const { return 0; }
};

struct CommitterKind {
  // Whether it serves a job of this size under these settings.
  bool (*applies)(const Config& config, std::uint32_t world_size);
  Duties (*duties)(const protocol::Open& request);
  std::unique_ptr<Committer> (*make)(const CommitterContext& context);
};

}  // namespace ckptd
