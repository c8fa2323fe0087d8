#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "store/history.hpp"

namespace ckptd {

struct Retention {
  std::uint64_t keep_last = 5;       // regular checkpoints
  std::uint64_t keep_every = 0;      // the regular checkpoints whose step is a multiple of this
  std::uint64_t keep_best = 0;       // by `ranking`
  std::uint64_t keep_protected = 2;  // healthy checkpoints from just before trouble
  std::uint64_t max_bytes = 0;       // 0: no quota
  Ranking ranking;
};

// The checkpoints to remove, oldest first. A pure function.
// Never among them, whatever the quota: the newest, the newest healthy one, and the pinned.
std::vector<CheckpointId> plan_removals(const std::map<CheckpointId, Entry>& entries,
                                        const Retention& retention);

// The bytes of the packs that these checkpoints need.
std::uint64_t pack_bytes(const std::map<CheckpointId, Entry>& entries);

}  // namespace ckptd
