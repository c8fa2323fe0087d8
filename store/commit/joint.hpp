#pragma once

// How several ranks commit one checkpoint through nothing but their shared directory.
//
//   1. Each rank offers the hashes of its chunks, as rank-R.offer.
//   2. Rank 0, once it has all the offers, writes the assignment: the one parent that the parts may refer to,
//      and the one rank that is to store each chunk that several have.
//   3. Each rank delivers its part: packs, then manifest, synced as store/history/archive.hpp says. A rank
//      that cannot wait for the assignment stores all the chunks whose bytes it has, and refers to no parent.
//   4. Whoever finds all the manifests indexes the borrowed chunks, and links the record. This is the commit.
//
// Giving up links a marker to the record's name instead, so exactly one of the two happens.
// Every file is looked for by name, since listings may lag.

#include <optional>

#include "store/chunks/writer.hpp"
#include "store/commit/joint_cache.hpp"
#include "store/format/history.hpp"

namespace ckptd {

struct Assignment {
  struct Lender {
    Hash hash{};
    std::uint32_t rank = 0;
    CKPTD_FIELDS(hash, rank)
  };
  std::uint64_t nonce = 0;
  std::optional<CheckpointId> parent;
  std::vector<Lender> lenders;
  CKPTD_FIELDS(nonce, parent, lenders)

  // Throws CorruptCheckpoint, naming `label`.
  static Assignment parse(std::string_view bytes, std::string_view label);
  // Empty when there is none. Throws CorruptCheckpoint.
  static std::optional<Assignment> read(Disk& disk, const CheckpointId& id);
};

enum class CommitState : std::uint8_t { open, committed, given_up, removed };

// One rank's side of a joint commit. No method waits for another rank, and each may be tried again after it
// has failed or after the daemon has died.
class JointCommit {
 public:
  JointCommit(std::shared_ptr<Disk> disk, const SnapshotHeader& header,
              std::shared_ptr<JointCache> cache = std::make_shared<JointCache>())
      : disk_(std::move(disk)), header_(header), cache_(std::move(cache)) {}

  CommitState read_state();
  [[nodiscard]] bool has_offered() const { return stage_ >= Stage::offered; }
  [[nodiscard]] bool has_delivered() const { return stage_ == Stage::delivered; }
  bool is_assigned();
  // A rank that has yet to offer, or to deliver. Empty once all have.
  std::optional<std::uint32_t> missing_offer();
  std::optional<std::uint32_t> missing_part();

  // Null unless it is committed.
  std::shared_ptr<const JointCache::Committed> read_committed() {
    return cache_->committed(*disk_, header_.id);
  }

  void offer(const ChunkSource& source, Pacer& pacer);
  // The next three throw TooLarge when a file would be over its limit.
  // For rank 0, under the archive's lock.
  void assign(const std::optional<CheckpointId>& parent);
  void deliver(const ChunkSource& source, const Terms& terms, const WriteOptions& options, Pacer& pacer);
  // Throws CorruptCheckpoint when the parts can never make a checkpoint.
  void commit(Pacer& pacer);
  // Removes what this rank needs no more, once the checkpoint is no longer open.
  void clean_up(CommitState state);

 private:
  [[nodiscard]] HashSet lent_chunks(Pacer& pacer) const;
  [[nodiscard]] std::pair<Manifest, std::string> read_part(std::uint32_t rank) const;

  enum class Stage : std::uint8_t { started, offered, delivered };
  // Whether this rank gave the record its name.
  enum class Link : std::uint8_t {
    not_made,
    unconfirmed,  // it tried and heard of a failure, so the record may be there without being synced
    made,
  };

  std::shared_ptr<Disk> disk_;
  SnapshotHeader header_;
  std::shared_ptr<JointCache> cache_;
  std::vector<ChunkFacts> offered_;  // until it has delivered
  Stage stage_ = Stage::started;
  Link link_ = Link::not_made;
  std::uint32_t offers_seen_ = 0;
  std::uint32_t parts_seen_ = 0;
};

// Makes sure that the checkpoint is never committed, and clears its directory. Its packs are left to the
// deleter. Returns false when it has been committed, or never begun.
bool give_up(Disk& disk, const CheckpointId& id);

// One rank's request that the other ranks persist their snapshots of this step too. It goes through a file,
// so it also reaches the daemons of trainers that hang.
struct PersistRequest {
  CheckpointId id;
  Terms terms;
  CKPTD_FIELDS(id, terms)
  bool operator==(const PersistRequest&) const = default;
};
std::vector<PersistRequest> read_persist_requests(Disk& disk, std::uint32_t attempt);
// Two ranks that post at once may overwrite each other, so the caller posts again for as long as it waits.
void post_persist_request(Disk& disk, const PersistRequest& request);

}  // namespace ckptd
