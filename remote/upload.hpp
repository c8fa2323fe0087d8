#pragma once

// Bringing a remote up to date. A checkpoint goes in this order, and is invisible there until the last line:
//   1. claim the remote for this attempt, unless a later one has, or one that it does not know of;
//   2. read and check its chunks, and upload the packs that the remote lacks, with the other nodes' help
//   (relay.hpp);
//   3. upload the manifests;
//   4. list the remote, to see that all are there and that the claim still holds;
//   5. upload the record.

#include <unordered_set>

#include "remote/backlog.hpp"
#include "remote/relay.hpp"

namespace ckptd::remote {

// Brings the remote up to date in steps, each of which does one thing. For one thread at a time.
class Uploader {
 public:
  struct StepOptions {
    // The attempt that saves, with its nonce. Without one, only a directory that made the remote's newest
    // attempt, or a later one, writes there.
    std::optional<Claim> attempt;
    bool by_hand = false;                // also adds to a remote whose newest attempt was only pulled here
    std::optional<Retention> retention;  // in place of the recorded one
    // For a daemon that is to exit: nothing later is uploaded, and nothing removed.
    std::optional<CheckpointId> last;
    NodeRanks node;
    // For a job whose nodes have disks of their own, which uploads and removes its checkpoints itself.
    bool sends_notes_only = false;
    // While this holds, mending gives way, since a restore needs the same lock.
    std::function<bool()> is_restoring = [] { return false; };
    // Hears of the backlog, and of the checkpoint whose upload begins.
    std::function<void(const Backlog&, const std::optional<CheckpointId>&)> on_plan = [](auto&&...) {};
  };

  struct Step {
    bool done = false;  // nothing was left to do
    std::optional<CheckpointId> uploaded;
    std::uint64_t bytes = 0;
    std::set<CheckpointId> removed;
    std::set<std::string> mended;  // local packs
    std::vector<std::string> warnings;
    std::string newest_fault;  // when it is done, but the newest checkpoint is too damaged to upload
  };

  // Does the most pressing thing. After an error it may be called again.
  Step step(Context& context, const StepOptions& options);

  // The checkpoints that were found damaged here, with the fault.
  [[nodiscard]] const std::map<CheckpointId, std::string>& corrupt() const { return corrupt_; }
  [[nodiscard]] std::set<CheckpointId> corrupt_ids() const;

 private:
  class StepRunner;

  std::map<std::string, std::string> sent_;
  std::unordered_set<std::uint64_t>
      verified_;  // the pieces of the last upload, which the next one mostly shares
  std::map<CheckpointId, std::string> corrupt_;
  std::set<std::string> unmendable_;
  std::string last_action_;
  bool removals_fail_ = false;  // they are tried again after the next upload
  bool newest_went_last_ = false;
};

}  // namespace ckptd::remote
