#pragma once

// Reads what a run has committed. It writes nothing but marks, and is safe beside a live job.

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/policy/troubles.hpp"
#include "store/disk/disk.hpp"
#include "store/format/manifest.hpp"
#include "store/format/record.hpp"

namespace ckptd {

struct Entry {
  Record record;
  Marks marks;
  Standing standing = Standing::sound;

  [[nodiscard]] bool temporary() const { return record.temporary && !marks.regular; }
  [[nodiscard]] bool protect() const { return record.protect || marks.protect; }
};

struct History {
  std::map<CheckpointId, Entry> entries;
  std::map<CheckpointId, std::string> damaged;  // committed, but the record is lost; with the fault
  std::vector<CheckpointId> unfinished;         // being written or removed, or left by a crash

  static History read(Disk& disk);
};

void set_standings(std::map<CheckpointId, Entry>& entries, const Troubles& troubles);

// How "best" is judged.
struct Ranking {
  std::string metric = "loss";
  bool maximize = false;
  CKPTD_FIELDS(metric, maximize)

  // Those that stand so or worse rank last. The loss says nothing of its own step's update, but an evaluation
  // does.
  [[nodiscard]] Standing last_from() const {
    return metric == "loss" ? Standing::blamed : Standing::abandoned;
  }
};

// What to keep. run.json records it, and store/history/retention.hpp applies it.
struct Retention {
  std::uint64_t keep_last = 5;       // regular checkpoints
  std::uint64_t keep_every = 0;      // the regular checkpoints whose step is a multiple of this
  std::uint64_t keep_best = 0;       // by `ranking`
  std::uint64_t keep_protected = 2;  // healthy checkpoints from just before trouble
  std::uint64_t max_bytes = 0;       // 0: no quota
  Ranking ranking;
  CKPTD_FIELDS(keep_last, keep_every, keep_best, keep_protected, max_bytes, ranking)
};

// What a job applies itself when its nodes have disks of their own.
struct JobRetention {
  Retention local;
  Retention remote;
  std::uint64_t max_backlog = 0;
  CKPTD_FIELDS(local, remote, max_backlog)
};

// The healthy checkpoints that have a finite value of the metric, best first; the newer wins a tie. Those
// that are blamed for trouble, or abandoned, come last.
std::vector<CheckpointId> ranked(const std::map<CheckpointId, Entry>& entries, const Ranking& ranking);

// Every checkpoint's directory, committed or not, oldest first.
std::vector<CheckpointId> list_checkpoints(Disk& disk);
// Lets `list_checkpoints` find a new checkpoint by name, on a node whose listings do not show it yet.
void note_recent(Disk& disk, const CheckpointId& id);

// Whether the file under the record's name is the marker of a checkpoint that was given up.
bool is_given_up(Disk& disk, const CheckpointId& id);

// Empty when the checkpoint is not committed. Throws CorruptCheckpoint when its record is damaged or lost.
std::optional<Record> read_record(Disk& disk, const CheckpointId& id);
// Its two halves.
std::optional<std::string> read_record_text(Disk& disk, const CheckpointId& id);
Record parse_record_of(Disk& disk, const CheckpointId& id, std::string_view text);
// Writes the same bytes anew and syncs them. After a failed sync, a second one of the same file proves
// nothing.
void rewrite_record(Disk& disk, const CheckpointId& id);

// The newest readable record that `accept` takes, without reading the older ones.
std::optional<Record> newest_record(Disk& disk, const std::function<bool(const Record&)>& accept = {});

// The same among those that stand better than `worst`, if there are any.
std::optional<Record> newest_record_above(Disk& disk, Standing worst,
                                          const std::function<bool(const Record&)>& accept = {});

// Whether anything was ever committed and not removed, damaged or not.
bool holds_checkpoints(Disk& disk);

// Null for a checkpoint of one rank. Throws CorruptCheckpoint.
std::shared_ptr<const Lending> read_lending(Disk& disk, const Record& record);

// Reads a checkpoint's manifests, with no chunk left borrowed. It throws CorruptCheckpoint unless they are
// those that the record names.
class ManifestReader {
 public:
  ManifestReader(Disk& disk, const Record& record)
      : ManifestReader(disk, record, read_lending(disk, record)) {}
  ManifestReader(Disk& disk, const Record& record, std::shared_ptr<const Lending> lending)
      : disk_(disk), record_(record), lending_(std::move(lending)) {}
  [[nodiscard]] Manifest read(std::uint32_t rank) const;

 private:
  Disk& disk_;
  const Record& record_;
  std::shared_ptr<const Lending> lending_;
};

inline Manifest read_manifest(Disk& disk, const Record& record, std::uint32_t rank = 0) {
  return ManifestReader(disk, record).read(rank);
}

inline constexpr const char* kPinMark = "pinned";
inline constexpr const char* kRegularMark = "regular";
inline constexpr const char* kProtectMark = "protected";
Marks read_marks(Disk& disk, const CheckpointId& id);
std::map<CheckpointId, Marks> read_all_marks(Disk& disk);
// Durable on return.
void set_mark(Disk& disk, const CheckpointId& id, const char* mark, bool on);
// Throws when the checkpoint is neither here nor on the remote. Once it returns, retention cannot be about to
// remove it.
void set_pinned(Disk& disk, const CheckpointId& id, bool pinned);

// Packs in which some reader found damage. No new checkpoint refers to them.
std::set<std::string> damaged_packs(Disk& disk);
void mark_damaged(Disk& disk, const std::string& pack);

// Whether the loss is finite, and so is each tensor that was finite in the last healthy checkpoint, or
// failing that in the first snapshot (baseline.hpp). So a mask that always holds infinities does not make a
// checkpoint unhealthy. `previous` is the checkpoint before this one, if that is at hand.
bool is_healthy(Disk& disk, const SnapshotHeader& header, const Description& description,
                const Record* previous, const std::vector<std::uint32_t>& nonfinite_arrays);

}  // namespace ckptd
