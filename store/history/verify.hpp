#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "common/state/checkpoint_id.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

struct Damage {
  std::set<std::string> faults;
  std::set<std::string> tensors;  // empty when the whole checkpoint is unreadable
};

struct Verdict {
  std::vector<CheckpointId> whole;
  std::map<CheckpointId, Damage> damaged;
  std::set<std::string> damaged_packs;
  std::vector<std::string> other_faults;
  std::vector<std::string> leftovers;  // harmless: unfinished work, or what a crash left of it
  std::uint64_t needed_bytes = 0;      // of the stored chunks that the checkpoints refer to
};

// Reads and checks every chunk of every checkpoint, each shared one once. It changes nothing.
// `on_progress` gets the bytes of the checkpoints done and of all, on the calling thread.
using VerifyProgress = std::function<void(std::uint64_t, std::uint64_t)>;
Verdict verify_run(Disk& disk, const VerifyProgress& on_progress = {});

}  // namespace ckptd
