#pragma once

// Everything that adds to or takes from a run's checkpoints.
//
// A commit goes in this order, and a crash after any line leaves the older checkpoints whole:
//   1. write and sync the packs, then sync packs/;
//   2. read back what `validate` asks for;
//   3. make the checkpoint's directory, then sync checkpoints/;
//   4. write and sync the manifest, give it its name, and sync the directory;
//   5. write and sync the record, link it to its name, and sync the directory. This is the commit.
//
// store/commit/joint.hpp says how several ranks share that work.
//
// A removal goes the other way:
//   1. rename the record to a tombstone, and sync the directory. This is the removal;
//   2. remove the manifests, and the packs that no record names;
//   3. remove the tombstone and the directory.

#include <memory>
#include <optional>

#include "store/chunks/writer.hpp"
#include "store/format/history.hpp"
#include "store/history/retention.hpp"

namespace ckptd {

// Remembers the history between commits, so that one commit's cost does not grow with it. For one thread at a
// time.
class Archive {
 public:
  // Without `job_is_live`, the caller has made sure that no rank still writes.
  explicit Archive(std::shared_ptr<Disk> disk, bool job_is_live = false)
      : disk_(std::move(disk)), job_is_live_(job_is_live) {}

  // Keeps other writers and deleters out while it lives. All changes need one.
  class Access {
   public:
    // Makes a lone rank's snapshot durable. If it already is, this only raises its terms to `cause` and
    // `protect`.
    const Entry& commit(const ChunkSource& source, Cause cause, bool protect, const WriteOptions& options,
                        Pacer& pacer);

    // For a joint commit. Retention keeps the parent that the assignment names, until the child is adopted
    // or given up.
    std::optional<CheckpointId> parent_for(const CheckpointId& child);
    void adopt(Entry entry);
    // Has the next sweep look for what the ranks have left of a checkpoint that was given up.
    void note_given_up() { archive_.look_for_leftovers_ = true; }

    [[nodiscard]] const History& history() const { return archive_.history_; }
    // What retention would remove now.
    std::vector<CheckpointId> plan(const Retention& retention);
    // Takes checkpoints out of the history, unless they are pinned or an unfinished one needs them. Returns
    // those taken.
    std::vector<CheckpointId> remove(const std::vector<CheckpointId>& ids);
    // Frees the space of what was removed, and of what crashes left behind.
    void sweep(Pacer& pacer);

   private:
    friend class Archive;
    Access(Archive& archive, std::unique_ptr<FileLock> lock)
        : archive_(archive), disk_(*archive.disk_), lock_(std::move(lock)) {}

    [[nodiscard]] const Record* record_before(const CheckpointId& id) const;
    Entry* already_committed(const SnapshotHeader& header);
    Record write(const ChunkSource& source, const Terms& terms, const WriteOptions& options, Pacer& pacer);
    bool end_unfinished(const CheckpointId& id);
    std::set<CheckpointId> parents_in_use();

    Archive& archive_;
    Disk& disk_;
    std::unique_ptr<FileLock> lock_;
  };

  Access lock(double timeout_s, const std::function<void()>& on_wait = {});
  // Takes no lock, so it is good for `history` and `plan` only.
  Access inspect();

 private:
  void reload();
  void add(Entry entry);

  std::shared_ptr<Disk> disk_;
  bool job_is_live_;
  // The token that this object last left in the lock file. Finding another there means that someone else has
  // held the lock since, and that the history must be read again.
  std::uint64_t note_ = 0;
  History history_;
  Ledger ledger_;  // of history_
  std::vector<std::string> unused_packs_;
  std::vector<CheckpointId> removed_;
  bool look_for_leftovers_ = false;
};

}  // namespace ckptd
