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

  // A pure function. It takes no heed of the `unfit` ones, which are damaged.
  static Backlog of(std::map<CheckpointId, Entry> local, const Catalog& catalog,
                    const std::set<CheckpointId>& unfit = {});

  // Takes the newest `most` that wait out of local retention's `removals`, and the one under way among them.
  // Returns those that wait and are removed all the same.
  std::vector<CheckpointId> spare(std::vector<CheckpointId>& removals, std::uint64_t most,
                                  const std::optional<CheckpointId>& under_way = {}) const;
};

}  // namespace ckptd::remote
