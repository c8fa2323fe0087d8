#pragma once

// Checking the files of a checkpoint that came from elsewhere, and giving them their names.

#include <functional>

#include "store/disk/view.hpp"
#include "store/format/history.hpp"

namespace ckptd {

struct DamageSearch {
  // It reads only the chunks that have a piece which this takes. Empty: all.
  std::function<bool(const std::string& pack, std::uint64_t offset)> wanted;
  std::function<void()> on_progress;
  std::vector<std::uint32_t> ranks;  // whose manifests it goes by. Empty: all
};
// Returns a fault for each damaged pack, and throws CorruptCheckpoint when a manifest is damaged.
std::map<std::string, std::string> find_damage(Disk& disk, const Record& record, const DamageSearch& search);

// Both need the archive's lock. The second goes in the order of a commit, and begins with the first.
void install_packs(Disk& disk, StagedDisk& staged, const std::function<void()>& on_progress);
void install_checkpoint(Disk& disk, StagedDisk& staged, const Entry& entry,
                        const std::function<void()>& on_progress);

}  // namespace ckptd
