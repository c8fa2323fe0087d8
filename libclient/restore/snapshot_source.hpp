#pragma once

// Where a restore finds states. A new kind of source is one file, and its name in the list at the end of this
// one.

#include <array>
#include <map>
#include <memory>
#include <set>

#include "libclient/restore/assembly.hpp"
#include "libclient/restore/restore.hpp"

namespace ckptd {

// What a rank finds of one candidate. The last in this list that any rank finds counts for all.
enum class Finding : std::uint8_t {
  ready,
  needs_all_parts,  // the rank's own part does not fit its state
  absent,
  unhealthy,
  damaged,
  overtaken,  // the sources have changed since they were listed
};

// What one restore asks of its sources, and where they note damage.
struct SourceQuery {
  const RestoreContext& context;
  bool wants_best = false;
  bool wants_healthy = false;
  bool wants_whole_tensors = false;  // of a new tree, which draws on every rank's part
  bool wants_some_keys = false;
  // These two are for the candidate in hand.
  std::optional<std::uint64_t> nonce;  // of its attempt, where two jobs may have used one number
  bool is_served = false;              // an earlier source has prepared it
  std::vector<std::string> faults;     // one for each candidate that is passed over
};

struct Candidates {
  std::set<CheckpointId> ids;
  // These two are for `wants_best` alone.
  std::map<CheckpointId, Entry> entries;
  std::map<CheckpointId, std::string> damaged;
};

// One rank's way to a snapshot.
struct OpenedSnapshot {
  Assembly assembly;
  CheckpointInfo info;
  Viewer viewer;
  Source source;
  // If set, `info.healthy` is not known yet. This finds it out, which costs least once the tensors have been
  // read.
  std::function<bool(const Assembly&)> judge_health;
};

// Each serves one restore, on each rank. They are asked in the order of kSnapshotSources, fastest first.
class SnapshotSource {
 public:
  enum class Parts : std::uint8_t { own, all };
  using Lookup = std::variant<Finding, OpenedSnapshot>;

  virtual ~SnapshotSource() = default;

  // All ranks call it together, before each listing.
  virtual void survey() {}
  // These two run on rank 0, since whatever all ranks can restore, that one can see.
  virtual void list(Candidates& candidates) = 0;
  virtual bool has_changed_since_listed() { return false; }

  // All ranks call it together, before each `open`.
  virtual void prepare(const CheckpointId& /*id*/, Parts /*parts*/) {}
  // Finding::absent leaves it to the next source. Throws CorruptCheckpoint.
  virtual Lookup open(const CheckpointId& /*id*/, Parts /*parts*/) { return Finding::absent; }
  // These two are for the source that was last asked to open it. The first follows a whole read, and the
  // second one that met damage.
  virtual bool still_holds(const CheckpointId& /*id*/) { return true; }
  virtual Finding on_damage(const CheckpointId& /*id*/, const CorruptCheckpoint& /*error*/) {
    return Finding::damaged;
  }

  // All ranks call it together, for a candidate that is absent or damaged. It may bring that within some
  // source's reach, and then has `try_again` restore it.
  virtual Finding supply(const CheckpointId& id, Finding finding,
                         const std::function<Finding()>& try_again) = 0;
  // What the user is told of a state that `opened_from` has served.
  virtual Source origin(const CheckpointId& /*id*/, Source opened_from) { return opened_from; }

  // All ranks call it, once it has been restored. `named_no_step` says that the newest was wanted.
  virtual void on_restored(const CheckpointId& /*id*/, bool /*named_no_step*/) {}

  // These are for when no candidate was restored. The first throws if it knows of one that lacks parts. If
  // all sources are empty the run counts as new, unless the last throws.
  virtual void refuse_if_lost(const std::function<bool(const CheckpointId&)>& /*is_wanted*/) {}
  virtual bool is_empty() = 0;
  virtual void report_losses() {}
};

// Each gives null when it has no part in this restore.
using MakeSnapshotSource = std::unique_ptr<SnapshotSource>(SourceQuery& query);
#define CKPTD_SNAPSHOT_SOURCES ring_source, peer_source, disk_source, remote_source
MakeSnapshotSource CKPTD_SNAPSHOT_SOURCES;
inline constexpr std::array kSnapshotSources{CKPTD_SNAPSHOT_SOURCES};

}  // namespace ckptd
