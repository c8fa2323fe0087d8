#pragma once

// A directory of a job whose nodes have disks of their own. It has the node's share of each checkpoint, and
// folders with copies of other nodes' shares. Each folder is laid out as a run, and is written like one.

#include <map>

#include "store/format/history.hpp"

namespace ckptd {

// First "", for the directory itself.
std::vector<std::string> folders_of_node(Disk& disk);
// In any of those.
std::uint32_t newest_attempt_of_node(Disk& disk);
std::vector<CheckpointId> list_checkpoints_of_node(Disk& disk);
// Each entry has the record of the first folder that has one.
History read_history_of_node(Disk& disk);
// Whether it is such a directory.
bool holds_shares(Disk& disk);

// The parts that some folders have of one checkpoint, by their ranks in the job. For one thread at a time.
class StoredParts {
 public:
  // All that the directory has. Empty if that is nothing. Throws CorruptCheckpoint for a damaged record.
  static std::optional<StoredParts> find(Disk& disk, const CheckpointId& id);
  // The same, where the caller has read one record.
  static StoredParts around(Disk& disk, const Record& record);
  // Just this one's.
  StoredParts(std::shared_ptr<Disk> folder, Record record) { add(std::move(folder), std::move(record)); }

  // The first that was found.
  [[nodiscard]] const Record& record() const { return shares_[0]->record; }
  [[nodiscard]] const RankSet& ranks() const { return ranks_; }
  [[nodiscard]] bool is_complete() const { return ranks_.covers(record().size_of_job()); }
  [[nodiscard]] bool is_healthy() const;
  // Says what is elsewhere, and what to do about it.
  [[nodiscard]] std::string explain_gap(const Disk& disk) const;

  // These are for one of `ranks`. The manifest's header is numbered as in the job.
  [[nodiscard]] const std::shared_ptr<Disk>& disk_of(std::uint32_t rank) const { return share_of(rank).disk; }
  [[nodiscard]] Manifest read(std::uint32_t rank) const;

 private:
  struct Share {
    std::shared_ptr<Disk> disk;
    Record record;
    RankSet ranks;
    std::optional<ManifestReader> reader;
  };

  void add(std::shared_ptr<Disk> folder, Record record);
  [[nodiscard]] Share& share_of(std::uint32_t rank) const;

  std::vector<std::shared_ptr<Share>> shares_;
  RankSet ranks_;
};

}  // namespace ckptd
