#pragma once

#include <map>
#include <memory>
#include <optional>

#include "ckptd/checkpointer.hpp"
#include "libclient/follow/refiller.hpp"
#include "libclient/follow/ring_feed.hpp"
#include "store/format/shares.hpp"

namespace ckptd {

// Reads one newer state of a run after another, from the node's rings or from disk. For one thread at a time.
class RunFollower {
 public:
  // `timeout` bounds the wait for each state.
  RunFollower(const std::filesystem::path& directory, Timeout timeout, Warn warn,
              std::function<void()> on_wait);
  RunFollower(const RunFollower&) = delete;
  RunFollower& operator=(const RunFollower&) = delete;
  ~RunFollower();

  // Waits for the next state. Unless the run `is_over`, an empty result means: call it again. It returns so
  // after a warning or a failed read, so that the host can show the one and free the tensors of the other.
  // The state may hold kSkipped nodes when there is an `into`.
  std::optional<Restored> try_next(const Value* into, const RestoreOptions& options);
  [[nodiscard]] bool is_over() const { return finished_at_ && finished_at_ == last_; }

 private:
  struct Target {
    const Value* into;
    const RestoreOptions& options;
    Viewer viewer;
  };
  struct Filled {
    Value state;
    std::vector<std::vector<std::uint32_t>> nonfinite;  // as from Refiller::fill
  };

  std::optional<Restored> wait_and_read(const Target& target);
  void look_at_run();
  [[nodiscard]] bool is_wanted(const CheckpointId& id) const;
  std::optional<StoredParts> newest_checkpoint();
  std::optional<StoredParts> open_checkpoint(const CheckpointId& id);
  std::optional<LiveSnapshot> wait_for_snapshot(double wait_s);
  std::optional<Restored> read(const LiveSnapshot& snapshot, const Target& target);
  std::optional<Restored> read(const StoredParts& stored, const Target& target);
  std::optional<Filled> fill(Assembly& assembly, const Target& target, bool scans);
  void pass_over(const CheckpointId& id, std::size_t ranks, ErrorCode code, const std::string& fault);
  [[nodiscard]] double time_left_s() const;
  void check_time() const;
  RingFeed& feed();

  std::string path_;
  Timeout timeout_;
  Warn warn_;
  std::function<void()> on_wait_;
  std::unique_ptr<RingFeed> feed_;
  pid_t process_ = 0;  // that made the feed
  Refiller refiller_;

  // The run, once it exists.
  Fd directory_;
  std::shared_ptr<Disk> disk_;
  std::string uuid_;
  std::optional<CheckpointId> finished_at_;
  Troubles troubles_;

  std::optional<CheckpointId> last_;              // that was returned
  std::optional<CheckpointId> useless_snapshot_;  // the newest that was offered and passed over
  // Those after `last_`, with the number of their parts that were here. More may arrive from other nodes.
  std::map<CheckpointId, std::size_t> useless_checkpoints_;

  // These are for the state that is being waited for.
  std::optional<double> began_at_s_;
  int losses_ = 0;  // reads that the job overtook
  bool is_into_mixed_ = false;
  bool has_warned_ = false;
  double last_read_s_ = 0;  // how long the last read of a snapshot took
};

}  // namespace ckptd
