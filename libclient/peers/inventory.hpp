#pragma once

// What the job's nodes hold of the run, in memory and on their own disks. Each node lists its own, and the
// lists add up.

#include "libclient/peers/context.hpp"
#include "store/format/history.hpp"

namespace ckptd {

// One node's share of a checkpoint, and who has it.
struct KnownShare {
  RankSet ranks;
  std::vector<std::uint32_t> nodes;       // in order
  std::vector<std::uint32_t> damaged_on;  // those of them whose copy is known to be damaged
  std::optional<std::string> on_remote;   // its folder there
  bool healthy = true;
  std::uint64_t raw_bytes = 0;
  std::uint64_t written_bytes = 0;
  CKPTD_FIELDS(ranks, nodes, damaged_on, on_remote, healthy, raw_bytes, written_bytes)
};

struct KnownStep {
  CheckpointId id;
  std::uint64_t nonce = 0;
  std::uint32_t job_size = 0;
  RankSet in_memory;
  bool was_whole = false;   // a ring shows that all ranks had captured it
  bool has_copies = false;  // some node has another's part
  bool was_copied = false;  // all copies had arrived
  double time = 0;          // these two are rank 0's, if it is in memory
  std::string metadata;
  std::vector<KnownShare> shares;
  std::uint32_t record_rank = UINT32_MAX;  // the first of the share whose record stands for all
  std::string record;
  CKPTD_FIELDS(id, nonce, job_size, in_memory, was_whole, has_copies, was_copied, time, metadata, shares,
               record_rank, record)
  mutable std::shared_ptr<const Record> parsed;

  static KnownStep of(const Record& record);
  void add(KnownStep other);
  // The ranks of the shares that `test` takes.
  [[nodiscard]] RankSet ranks_where(const std::function<bool(const KnownShare&)>& test) const;
  [[nodiscard]] RankSet stored() const;
  [[nodiscard]] RankSet missing() const;
  [[nodiscard]] bool is_checkpoint() const { return stored().covers(job_size); }
  // For one with shares: as a record of the whole job would have it.
  [[nodiscard]] Record whole_record() const;
};

struct Inventory {
  struct Marked {
    CheckpointId id;
    Marks marks;
    CKPTD_FIELDS(id, marks)
  };
  // How many of an attempt's ranks had the directories that are here.
  struct Attendance {
    std::uint64_t nonce = 0;
    std::uint32_t ranks = 0;
    CKPTD_FIELDS(nonce, ranks)
  };
  struct Fault {
    CheckpointId id;
    std::string text;
    CKPTD_FIELDS(id, text)
  };
  std::vector<KnownStep> steps;  // by id and nonce
  std::vector<Marked> marks;     // by id
  std::vector<Attendance> attendance;
  std::vector<Fault> faults;        // of records that cannot be read
  std::uint32_t stale_attempt = 0;  // as in protocol::Forget
  bool is_incomplete = false;       // some node could not read its disk
  CKPTD_FIELDS(steps, marks, attendance, faults, stale_attempt, is_incomplete)

  void add(Inventory other);
  void add(KnownStep step);
  void add_marks(const CheckpointId& id, const Marks& more);
  // Null unless all its parts are somewhere.
  [[nodiscard]] const KnownStep* find_whole(const CheckpointId& id) const;
  [[nodiscard]] Marks marks_of(const CheckpointId& id) const;
  // Of the steps with shares that `test` takes.
  [[nodiscard]] std::map<CheckpointId, Entry> entries(
      const std::function<bool(const KnownStep&)>& test) const;
  // Whether a step that lacks parts once had them all, as far as anyone can tell.
  [[nodiscard]] bool is_loss(const KnownStep& step) const;
};

// These list what this node has.
std::vector<protocol::Holding> list_holdings(Session& session, const std::optional<CheckpointId>& id = {});
// It leaves out the snapshots up to `stale_attempt`, and finds out whether later ones are stale too.
Inventory list_memory(const PeerContext& context, std::uint32_t stale_attempt, bool with_metadata);
// Of all checkpoints, or of just these and the damaged ones. Either way it has all marks.
Inventory list_disk(const PeerContext& context, const std::vector<CheckpointId>* ids = nullptr);

// Maps the ring of a holding. Empty if it no longer has that snapshot.
std::optional<std::pair<SlotView, Segments>> map_holding(Session& session, const protocol::Holding& holding);

}  // namespace ckptd
