#pragma once

#include "store/format/catalog.hpp"

namespace ckptd::remote {

// The local checkpoints that a remote lacks, and would keep if it had them all. So it leaves out superseded
// temporary ones, and those that the remote's retention has removed.
struct Backlog {
  std::set<CheckpointId> waiting;
  std::uint64_t bytes = 0;  // of the packs that no checkpoint there has
  double oldest_time = 0;   // of capture
  std::optional<CheckpointId> newest_there;
  std::set<CheckpointId> kept;  // `waiting`, and those there that would stay

  // A pure function. It ignores the local checkpoints in `corrupt`.
  static Backlog of(std::map<CheckpointId, Entry> local, const Catalog& catalog,
                    const std::set<CheckpointId>& corrupt = {});

  // Keeps local retention from removing what is still to be uploaded: takes up to `most` such checkpoints out
  // of `removals`, first the one under way and then the newest. Returns those that are removed all the same.
  std::vector<CheckpointId> defer_removals(std::vector<CheckpointId>& removals, std::uint64_t most,
                                           const std::optional<CheckpointId>& under_way = {}) const;
};

}  // namespace ckptd::remote
