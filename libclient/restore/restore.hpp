#pragma once

#include <functional>
#include <optional>

#include "ckptd/checkpointer.hpp"
#include "common/ipc/slot.hpp"
#include "libclient/ranks/group.hpp"
#include "libclient/restore/merge.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

using Warn = std::function<void(const std::string&)>;
void warn_on_stderr(const std::string& message);

struct Catalog;
// For a run that was opened with a remote. Throws when there is none.
Catalog read_catalog(Disk& disk);

struct FetchOutcome {
  bool is_new = false;
  bool changed = false;
  bool gone = false;  // from the remote, since it was listed
  std::string fault;  // why the remote cannot make it whole
  CKPTD_FIELDS(is_new, changed, gone, fault)
};

struct RestoreContext {
  Disk& disk;
  const Group& group;  // for `load`, just this process
  Viewer viewer;       // a `world_size` of 0 stands for whatever the checkpoint's is
  Warn warn;
  std::function<void()> on_wait;
  std::vector<SlotView> ring;  // of ClientSlots
  std::function<void(const std::string& pack)> on_damaged_pack;
  // Waits until the snapshot is durable or given up, if it is owed. With `demand`, it owes it first.
  std::function<void(std::uint64_t sequence, bool demand)> persist;
  unsigned copy_threads = 0;
  // Set when the run has a remote. All ranks call it together, to make a checkpoint whole on disk.
  std::function<FetchOutcome(const CheckpointId&)> fetch;
};

struct Recovered {
  Restored restored;  // its state may hold kSkipped nodes when there was an `into`
  CheckpointId id;
  std::uint64_t slot_bytes = 0;  // what saving the same state again would take; 0 after a change of layout
};

// Picks a snapshot from the ring, the disk and the remote, the same on all ranks, and loads it. Empty only
// when they hold nothing at all.
std::optional<Recovered> recover(const RestoreContext& context, const Value* into,
                                 const RestoreOptions& options);

// From disk alone. Throws when nothing is there.
Restored load_tree(const RestoreContext& context, const Value* into, const RestoreOptions& options);
Restored load_tree(const std::filesystem::path& directory, const Value* into, const RestoreOptions& options,
                   const Warn& warn, const std::function<void()>& on_wait);

std::vector<CheckpointInfo> read_history(Disk& disk);
std::optional<CheckpointInfo> read_latest(Disk& disk);
// Absolute, and without a slash at the end.
std::string absolute_path(const std::filesystem::path& directory);

}  // namespace ckptd
