#pragma once

// Makes checkpoints of what the nodes write to their own disks.
//
// Each daemon commits its node's share by itself, and so do the keepers of its copies. Once any rank owes a
// snapshot, its slot stays taken until the rounds have had all ranks owe it, and have copied it. When no ring
// owes it any more, the nodes read their records. If those cover all ranks, the step is durable: only then is
// anyone told, and anything older removed.

#include "libclient/peers/copier.hpp"
#include "libclient/peers/inventory.hpp"
#include "libclient/peers/uploads.hpp"

namespace ckptd {

// For the thread of the rounds. Its state is alike on all ranks.
class Durability {
 public:
  struct Demand {
    CheckpointId id;
    Terms terms;
    CKPTD_FIELDS(id, terms)
  };
  struct Poll {
    std::optional<Demand> demand;  // the oldest
    std::uint64_t written = 0;     // how many of the awaited steps no ring owes any more
    std::optional<protocol::Failure> failure;
    std::vector<CheckpointId> unwanted;
    std::vector<CheckpointId> draining;  // what daemons still owe of earlier jobs
    bool is_recovering = false;          // a daemon writes for an earlier job, or a node rebuilds copies
    Uploads::Poll uploads;
    CKPTD_FIELDS(demand, written, failure, unwanted, draining, is_recovering, uploads)
    void add(const Poll& other);
  };

  // `history` is what the nodes' disks and the remote held when the run was opened.
  Durability(const PeerContext& context, const Conversation& conversation, Copier& copier,
             JobRetention retention, Inventory history);

  Poll poll();
  // Does all but take up the demand. Returns whether the history has changed.
  bool advance(const Poll& all, bool has_saved, bool is_awaited);
  // In place of a step that was to be written and that some rank had skipped: the next one that all have.
  [[nodiscard]] std::optional<Demand> substitute(const std::vector<CheckpointId>& held) const;
  // `is_held` says whether all rings have the snapshot.
  void take_up(const Demand& demand, bool is_held);
  // Lets the trainer reuse its slots when the rounds have ended.
  void settle_all() const;
  void stop();

  [[nodiscard]] const Inventory& history() const { return history_; }
  [[nodiscard]] const std::vector<CheckpointId>& awaited() const { return awaited_; }
  // The steps that have become durable since the last call.
  std::vector<CheckpointId> take_agreed() { return std::exchange(newly_agreed_, {}); }
  [[nodiscard]] bool is_recovering() const { return stage_ != Stage::steady; }
  [[nodiscard]] const Uploads& uploads() const { return uploads_; }

 private:
  enum class Stage : std::uint8_t { draining, rebuilding, steady };

  Inventory gather(const std::vector<CheckpointId>* ids);
  void agree(std::size_t count);
  void tidy();
  // Returns whether all nodes could be read.
  bool survey_again();
  void recover(const Poll& all);

  const PeerContext& context_;
  const Conversation& conversation_;
  Copier& copier_;
  JobRetention retention_;
  Inventory history_;
  std::vector<CheckpointId> awaited_;
  std::vector<CheckpointId> newly_agreed_;
  CheckpointId agreed_;
  std::set<CheckpointId> unwanted_;
  std::optional<Demand> missed_;
  std::set<CheckpointId> late_;  // were still being written when the job stopped waiting for that
  bool lacks_copies_ = false;
  Stage stage_ = Stage::draining;
  double drain_until_s_;
  Uploads uploads_;
  std::vector<std::pair<CheckpointId, std::string>> not_rebuilt_;  // the rebuilder's while that runs
  Task rebuilder_;
};

}  // namespace ckptd
