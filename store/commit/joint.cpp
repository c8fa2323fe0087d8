#include "store/commit/joint.hpp"

#include <algorithm>
#include <unordered_map>

#include "common/os/assert.hpp"
#include "store/chunks/chunk_reader.hpp"
#include "store/commit/part.hpp"
#include "store/commit/record_builder.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr std::string_view kOfferMagic = "ckptdoff";
constexpr std::string_view kAssignmentMagic = "ckptdasg";
constexpr std::string_view kPersistRequestsMagic = "ckptdcal";
// A chunk that many ranks hold is stored by one of at most this many. A rank that restores opens a pack of
// each of them, so more would cost more than they gain.
constexpr std::size_t kMostLenders = 64;
constexpr std::size_t kMostPersistRequests = 2 * limits::kSlots;

struct Offer {
  struct Item {
    Hash hash{};
    std::uint32_t size_bytes = 0;  // 0: the rank lacks its bytes
    CKPTD_FIELDS(hash, size_bytes)
  };
  std::uint64_t nonce = 0;
  std::vector<Item> chunks;
  CKPTD_FIELDS(nonce, chunks)
};
static_assert((limits::kStateBytes / kChunkBytes + limits::kTensors) * sizeof(Offer::Item) <
                  limits::kManifestBytes,
              "the offer of any state that can be saved can also be read");

template <class T>
std::optional<T> read_sealed(Disk& disk, const std::string& path, std::string_view magic) {
  const auto bytes = read_file(disk, path, limits::kManifestBytes);
  return bytes ? std::optional(unseal<T>(magic, *bytes, disk.label(path))) : std::nullopt;
}

// The ranks that hold one chunk. Beyond kMostLenders, only an evenly spaced sample of them is kept.
struct Holders {
  std::uint32_t size_bytes = 0;
  std::uint32_t count = 0;
  std::uint32_t last = 0;
  std::uint32_t spacing = 1;
  bool is_lacked = false;  // by some rank that has it in its part
  std::vector<std::uint32_t> candidates;

  void add(std::uint32_t rank) {
    if (count > 0 && rank == last) return;
    last = rank;
    if (count++ % spacing != 0) return;
    if (candidates.size() == kMostLenders) {
      for (std::size_t i = 0; i < kMostLenders / 2; ++i) candidates[i] = candidates[2 * i];
      candidates.resize(kMostLenders / 2);
      spacing *= 2;
    }
    candidates.push_back(rank);
  }
  [[nodiscard]] bool is_shared() const { return count > 1 || is_lacked; }
};

// A source whose chunks were hashed for the offer, and need not be again.
class OfferedChunks final : public ChunkSource {
 public:
  OfferedChunks(const ChunkSource& source, const std::vector<ChunkFacts>& offered)
      : source_(source), offered_(offered) {}

  [[nodiscard]] const SnapshotHeader& header() const override { return source_.header(); }
  [[nodiscard]] const Description& description() const override { return source_.description(); }
  [[nodiscard]] std::optional<ChunkFacts> facts(const ChunkPlace& place) const override {
    return offered_[place.index];
  }
  [[nodiscard]] bool lacks(const ChunkPlace& place) const override { return source_.lacks(place); }

  std::span<const std::byte> read(const ChunkPlace& place, std::vector<std::byte>& buffer) const override {
    const auto bytes = source_.read(place, buffer);
    // Only a source that copies may give other bytes the second time.
    if (bytes.data() == buffer.data() && hash_of(bytes) != offered_[place.index].hash) {
      throw SnapshotLost(cat("tensor ", in_quotes(description().arrays[place.array].name),
                             " changed while it was being saved"));
    }
    return bytes;
  }

 private:
  const ChunkSource& source_;
  const std::vector<ChunkFacts>& offered_;
};

}  // namespace

Assignment Assignment::parse(std::string_view bytes, std::string_view label) {
  return unseal<Assignment>(kAssignmentMagic, bytes, label);
}

std::optional<Assignment> Assignment::read(Disk& disk, const CheckpointId& id) {
  return read_sealed<Assignment>(disk, paths::assignment(id), kAssignmentMagic);
}

CommitState JointCommit::read_state() {
  const CheckpointId& id = header_.id;
  // A rank that gives up writes its marker and then removes the manifests. Checking in the opposite order
  // means that a manifest which was removed that way is always explained by the marker.
  const bool part_is_there = disk_->exists(paths::manifest(id, header_.rank));
  const bool decided = disk_->exists(paths::record(id));
  if (disk_->exists(paths::given_up(id))) return CommitState::given_up;
  if (decided && read_committed()) return CommitState::committed;
  if (disk_->exists(paths::tombstone(id))) return CommitState::removed;
  if (decided) return is_given_up(*disk_, id) ? CommitState::given_up : CommitState::removed;
  if (has_delivered() && !part_is_there) return CommitState::removed;
  if (part_is_there) stage_ = Stage::delivered;  // by a daemon that has died since
  return CommitState::open;
}

bool JointCommit::is_assigned() { return disk_->exists(paths::assignment(header_.id)); }

std::optional<std::uint32_t> JointCommit::missing_offer() {
  for (; offers_seen_ < header_.world_size; ++offers_seen_) {
    if (!disk_->exists(paths::offer(header_.id, offers_seen_))) return offers_seen_;
  }
  return std::nullopt;
}

std::optional<std::uint32_t> JointCommit::missing_part() {
  // Each rank starts at its neighbour, so that most stop after a few looks.
  for (; parts_seen_ < header_.world_size; ++parts_seen_) {
    const std::uint32_t rank = (header_.rank + parts_seen_) % header_.world_size;
    if (!disk_->exists(paths::manifest(header_.id, rank))) return rank;
  }
  return std::nullopt;
}

void JointCommit::offer(const ChunkSource& source, Pacer& pacer) {
  CKPTD_ASSERT(stage_ == Stage::started);
  Offer offer{header_.nonce};
  std::vector<std::byte> buffer;
  const auto& arrays = source.description().arrays;
  offered_.clear();
  for (const ChunkPlace& place : chunk_places(arrays)) {
    const auto known = source.facts(place);
    offered_.push_back(known ? *known : examine(arrays[place.array].dtype, source.read(place, buffer)));
    offer.chunks.push_back(
        {offered_.back().hash, source.lacks(place) ? 0 : static_cast<std::uint32_t>(place.size_bytes)});
    pacer.on_progress();
  }
  if (header_.rank == 0) note_recent(*disk_, header_.id);
  disk_->make_directory(paths::checkpoint(header_.id));
  replace_file(*disk_, paths::offer(header_.id, header_.rank), seal(kOfferMagic, offer));
  stage_ = Stage::offered;
}

void JointCommit::assign(const std::optional<CheckpointId>& parent) {
  std::unordered_map<Hash, Holders, HashBits> holders;
  std::vector<const decltype(holders)::value_type*> in_order;
  for (std::uint32_t rank = 0; rank < header_.world_size; ++rank) {
    const std::string path = paths::offer(header_.id, rank);
    const auto offer = read_sealed<Offer>(*disk_, path, kOfferMagic);
    if (!offer || offer->nonce != header_.nonce)
      fail(ErrorCode::corrupt, disk_->label(path), " is missing or belongs to another job");
    for (const auto& [hash, size_bytes] : offer->chunks) {
      const auto [entry, added] = holders.try_emplace(hash);
      if (added) in_order.push_back(&*entry);
      Holders& held = entry->second;
      held.size_bytes = std::max(held.size_bytes, size_bytes);
      held.is_lacked = held.is_lacked || size_bytes == 0;
      if (size_bytes > 0) held.add(rank);
    }
  }
  std::vector<std::uint64_t> load_bytes(header_.world_size);
  for (const auto& [hash, held] : holders) load_bytes[held.last] += held.is_shared() ? 0 : held.size_bytes;
  Assignment assignment{header_.nonce, parent};
  for (const auto* entry : in_order) {
    const auto& [hash, held] = *entry;
    if (!held.is_shared()) continue;
    if (held.count == 0) fail(ErrorCode::corrupt, "a replica changed while it was being captured");
    const std::uint32_t rank =
        *std::min_element(held.candidates.begin(), held.candidates.end(),
                          [&](auto a, auto b) { return load_bytes[a] < load_bytes[b]; });
    load_bytes[rank] += held.size_bytes;
    assignment.lenders.push_back({hash, rank});
  }
  publish_file(*disk_, paths::assignment(header_.id),
               within_limit(seal(kAssignmentMagic, assignment), limits::kManifestBytes,
                            "the list of the chunks that its ranks share", "Save fewer, larger tensors"));
}

void JointCommit::deliver(const ChunkSource& source, const Terms& terms, const WriteOptions& options,
                          Pacer& pacer) {
  CKPTD_ASSERT(stage_ == Stage::offered);
  const CheckpointId& id = header_.id;
  const auto shares = cache_->shares(*disk_, id);
  if (shares && shares->nonce != header_.nonce)
    fail(ErrorCode::busy, "another job is writing ", disk_->label(paths::checkpoint(id)));
  HashSet borrowed;
  if (shares) {
    for (const auto& [hash, has_nonfinite] : offered_) {
      const auto lender = shares->lenders.find(hash);
      if (lender != shares->lenders.end() && lender->second != header_.rank) borrowed.insert(hash);
    }
  }
  std::shared_ptr<const ParentCheckpoint> parent;
  try {
    if (shares && shares->parent) parent = cache_->parent(*disk_, *shares->parent);
  } catch (const CorruptCheckpoint&) {
    parent.reset();  // the part can do without
  }
  WrittenPart part =
      write_part(*disk_, OfferedChunks(source, offered_), terms, parent.get(), borrowed, options, pacer);
  disk_->sync_directory(paths::kCheckpoints);
  const std::string manifest_bytes = part.manifest.serialize();
  if (disk_->exists(paths::given_up(id))) return;
  // Once the manifest has its name, another rank may commit, even if this one then hears of a failure. From
  // here on only the deleter may remove the packs: what is left of a checkpoint that was committed and
  // removed can still be given up, while newer ones share them.
  part.packs->keep();
  publish_file(*disk_, paths::manifest(id, header_.rank), manifest_bytes);
  stage_ = Stage::delivered;
  offered_ = std::vector<ChunkFacts>();
}

std::pair<Manifest, std::string> JointCommit::read_part(std::uint32_t rank) const {
  const std::string path = paths::manifest(header_.id, rank);
  auto bytes = read_file(*disk_, path, limits::kManifestBytes);
  if (!bytes) fail(ErrorCode::corrupt, disk_->label(path), " is missing");
  Manifest manifest = Manifest::parse(*bytes, disk_->label(path));
  const SnapshotHeader& header = manifest.header;
  if (header.id != header_.id || header.nonce != header_.nonce || header.rank != rank ||
      header.world_size != header_.world_size) {
    fail(ErrorCode::corrupt, disk_->label(path), " belongs to another checkpoint");
  }
  return {std::move(manifest), std::move(*bytes)};
}

HashSet JointCommit::lent_chunks(Pacer& pacer) const {
  HashSet lent;
  if (const auto assignment = Assignment::read(*disk_, header_.id)) {
    for (const auto& lender : assignment->lenders) lent.insert(lender.hash);
    return lent;
  }
  // Even without one, ranks borrow the replicas that were dealt to others.
  for (std::uint32_t rank = 0; rank < header_.world_size; ++rank) {
    for (const auto part = read_part(rank); const Chunk& chunk : part.first.chunks) {
      if (chunk.is_borrowed()) lent.insert(chunk.piece.hash);
    }
    pacer.on_progress();
  }
  return lent;
}

void JointCommit::commit(Pacer& pacer) {
  const CheckpointId& id = header_.id;
  RecordBuilder builder(lent_chunks(pacer));
  for (std::uint32_t rank = 0; rank < header_.world_size; ++rank) {
    const auto [manifest, bytes] = read_part(rank);
    builder.add(manifest, bytes);
    pacer.on_progress();
  }
  const auto [record, shared] = builder.finish();
  const std::string record_text = record.serialize();
  for (const auto& [name, size_bytes] : record.packs) check_pack_size(*disk_, name, size_bytes);
  // This also syncs the manifests' names, which their ranks may not have lived to do.
  publish_file(*disk_, paths::shared(id), shared);
  if (read_file(*disk_, paths::shared(id), limits::kManifestBytes) != shared)
    fail(ErrorCode::corrupt, disk_->label(paths::shared(id)), " does not hold what was written");
  if (disk_->exists(paths::given_up(id))) return;
  link_ = Link::unconfirmed;
  link_ = publish_file(*disk_, paths::record(id), record_text) ? Link::made : Link::not_made;
}

void JointCommit::clean_up(CommitState state) {
  const CheckpointId& id = header_.id;
  if (state == CommitState::given_up) {
    give_up(*disk_, id);
    return;
  }
  if (state == CommitState::committed && !disk_->exists(paths::commit_marker(id))) {
    if (link_ == Link::unconfirmed) rewrite_record(*disk_, id);
    disk_->sync_directory(paths::checkpoint(id));
    // Other ranks leave the marker alone: they may be so late that the checkpoint is already being removed.
    if (header_.rank == 0 || link_ == Link::made) touch_file(*disk_, paths::commit_marker(id));
  }
  disk_->remove(paths::offer(id, header_.rank));
  if (header_.rank == 0) disk_->remove(paths::assignment(id));
}

bool give_up(Disk& disk, const CheckpointId& id) {
  if (!disk.exists(paths::given_up(id))) {
    if (!disk.exists(paths::checkpoint(id)) || disk.exists(paths::commit_marker(id)) ||
        disk.exists(paths::tombstone(id))) {
      return false;
    }
    try {
      if (!publish_file(disk, paths::record(id), given_up_marker()) && !is_given_up(disk, id)) return false;
    } catch (const SystemError& error) {
      if (error.number() != ENOENT) throw;
      return disk.exists(paths::given_up(id));  // another rank has cleared the directory
    }
    // The mark outlives the directory, and stops a late rank from starting over.
    disk.make_directory(paths::kAttempts);  // a run may have been copied without it
    disk.make_directory(paths::attempt(id.attempt));
    touch_file(disk, paths::given_up(id));
    disk.sync_directory(paths::attempt(id.attempt));
  }
  clear_checkpoint(disk, id, paths::record(id));
  return true;
}

std::vector<PersistRequest> read_persist_requests(Disk& disk, std::uint32_t attempt) {
  try {
    return read_sealed<std::vector<PersistRequest>>(disk, paths::persist_requests(attempt),
                                                    kPersistRequestsMagic)
        .value_or(std::vector<PersistRequest>{});
  } catch (const CorruptCheckpoint&) {
    return {};  // whoever still waits will post again
  }
}

void post_persist_request(Disk& disk, const PersistRequest& request) {
  std::vector<PersistRequest> requests = read_persist_requests(disk, request.id.attempt);
  if (std::find(requests.begin(), requests.end(), request) != requests.end()) return;
  if (requests.size() >= kMostPersistRequests) requests.erase(requests.begin());
  requests.push_back(request);
  replace_hint(disk, paths::persist_requests(request.id.attempt), seal(kPersistRequestsMagic, requests));
}

}  // namespace ckptd
