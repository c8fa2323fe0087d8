#pragma once

#include <functional>
#include <optional>

#include "ckptd/checkpointer.hpp"
#include "libclient/ranks/group.hpp"
#include "libclient/restore/merge.hpp"
#include "libclient/session/session.hpp"
#include "libclient/session/warn.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

class Peers;

struct RestoreContext {
  Disk& disk;
  const Group& group;  // for `load`, just this process
  Viewer viewer;       // a `world_size` of 0 stands for whatever the checkpoint's is
  Warn warn;
  std::function<void()> on_wait;
  // The rest is for an open run. Without a session, there is only the disk.
  Session* session = nullptr;
  bool ranks_have_floor = false;  // every rank's ring holds some one step
  bool has_remote = false;
  unsigned copy_threads = 0;
  Peers* peers = nullptr;
  const Troubles* troubles = nullptr;  // by default those in run.json
  // For a rollback: which states will do, and what to say if none is left.
  std::function<bool(const CheckpointId&)> admits;
  std::string none_admitted;
};

// A `check` hook that has no effects. It may also be shown checkpoints that are not restored, which saves
// reading the chosen one twice: see fallback.hpp.
struct PureCheck {
  std::function<void(const Value& tree)> check;
  void operator()(const Value& tree) const { check(tree); }
};

struct Recovered {
  Restored restored;  // its state may hold kSkipped nodes when there was an `into`
  CheckpointId id;
  CheckpointId newest_listed;  // by any source, whichever step was asked for
};

// Picks a snapshot from all sources, the same on all ranks, and loads it. Empty only when they hold nothing
// at all.
std::optional<Recovered> recover(const RestoreContext& context, const Value* into,
                                 const RestoreOptions& options);

// The state that `recover` would try first when no step is named. It reads no tensors.
std::optional<CheckpointId> find_newest(const RestoreContext& context);

// From disk alone. Throws when nothing is there.
Restored load_tree(const RestoreContext& context, const Value* into, const RestoreOptions& options);
Restored load_tree(const std::filesystem::path& directory, const Value* into, const RestoreOptions& options,
                   const Warn& warn, const std::function<void()>& on_wait);

}  // namespace ckptd
