#include "store/commit/joint.hpp"

#include <algorithm>
#include <unordered_map>

#include "store/chunks/chunk_reader.hpp"
#include "store/commit/part.hpp"
#include "store/commit/tally.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr std::string_view kOfferMagic = "ckptdoff";
constexpr std::string_view kAssignmentMagic = "ckptdasg";
constexpr std::string_view kCallsMagic = "ckptdcal";
// Every rank that reads a replica opens a pack of each lender, so more of them would cost more than they
// gain.
constexpr std::size_t kMostLenders = 64;
constexpr std::size_t kMostCalls = 2 * limits::kSlots;

struct Offer {
  struct Item {
    Hash hash{};
    std::uint32_t size_bytes = 0;
    CKPTD_FIELDS(hash, size_bytes)
  };
  std::uint64_t nonce = 0;
  std::vector<Item> chunks;
  CKPTD_FIELDS(nonce, chunks)
};

template <class T>
std::optional<T> read_sealed(Disk& disk, const std::string& path, std::string_view magic) {
  const auto bytes = read_file(disk, path, limits::kManifestBytes);
  return bytes ? std::optional(unseal<T>(magic, *bytes, disk.label(path))) : std::nullopt;
}

// The ranks that hold one chunk, thinned out evenly as they come.
struct Holders {
  std::uint32_t size_bytes = 0;
  std::uint32_t count = 0;
  std::uint32_t last = 0;
  std::uint32_t spacing = 1;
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
};

}  // namespace

std::optional<Assignment> Assignment::read(Disk& disk, const CheckpointId& id) {
  return read_sealed<Assignment>(disk, paths::assignment(id), kAssignmentMagic);
}

Fate JointCommit::fate() {
  const CheckpointId& id = header_.id;
  // Whoever gives up leaves its mark before it removes a manifest, so the looks go in the other order.
  const bool part_is_there = disk_->exists(paths::manifest(id, header_.rank));
  const bool decided = disk_->exists(paths::record(id));
  if (disk_->exists(paths::given_up(id))) return Fate::given_up;
  if (decided && read_record(*disk_, id)) return Fate::committed;
  if (disk_->exists(paths::tombstone(id))) return Fate::removed;
  if (decided) return is_given_up(*disk_, id) ? Fate::given_up : Fate::removed;
  if (delivered_ && !part_is_there) return Fate::removed;
  if (part_is_there) offered_ = delivered_ = true;  // by a daemon that has died since
  return Fate::open;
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

void JointCommit::offer(const Snapshot& snapshot, Pacer& pacer) {
  Offer offer{header_.nonce};
  for (const ChunkPlace& place : chunk_places(snapshot.description.arrays)) {
    const std::uint64_t at = snapshot.description.arrays[place.array].slot_offset + place.offset;
    offer.chunks.push_back(
        {hash_of(snapshot.data.subspan(at, place.size_bytes)), static_cast<std::uint32_t>(place.size_bytes)});
    pacer.on_progress();
  }
  if (header_.rank == 0) note_recent(*disk_, header_.id);
  disk_->make_directory(paths::checkpoint(header_.id));
  replace_file(*disk_, paths::offer(header_.id, header_.rank), seal(kOfferMagic, offer));
  offered_ = true;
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
      const auto [entry, added] = holders.try_emplace(hash, Holders{size_bytes});
      entry->second.add(rank);
      if (added) in_order.push_back(&*entry);
    }
  }
  std::vector<std::uint64_t> load_bytes(header_.world_size);
  for (const auto& [hash, held] : holders) load_bytes[held.last] += held.count == 1 ? held.size_bytes : 0;
  Assignment assignment{header_.nonce, parent};
  for (const auto* entry : in_order) {
    const auto& [hash, held] = *entry;
    if (held.count == 1) continue;
    const std::uint32_t rank =
        *std::min_element(held.candidates.begin(), held.candidates.end(),
                          [&](auto a, auto b) { return load_bytes[a] < load_bytes[b]; });
    load_bytes[rank] += held.size_bytes;
    assignment.lenders.push_back({hash, rank});
  }
  publish_file(*disk_, paths::assignment(header_.id), seal(kAssignmentMagic, assignment));
}

void JointCommit::deliver(const Snapshot& snapshot, const Terms& terms, const WriteOptions& options,
                          Pacer& pacer) {
  const CheckpointId& id = header_.id;
  const Assignment assignment = Assignment::read(*disk_, id).value_or(Assignment{header_.nonce});
  if (assignment.nonce != header_.nonce)
    fail(ErrorCode::busy, "another job is writing ", disk_->label(paths::checkpoint(id)));
  HashSet borrowed;
  for (const auto& [hash, rank] : assignment.lenders) {
    if (rank != header_.rank) borrowed.insert(hash);
  }
  std::optional<Record> parent;
  try {
    if (assignment.parent) parent = read_record(*disk_, *assignment.parent);
  } catch (const CorruptCheckpoint&) {
    parent.reset();  // the part can do without
  }
  WrittenPart part =
      write_part(*disk_, snapshot, terms, parent ? &*parent : nullptr, borrowed, options, pacer);
  disk_->sync_directory(paths::kCheckpoints);
  if (disk_->exists(paths::given_up(id))) return;
  // Once the manifest has its name, another rank may commit, even if this one then hears of a failure. From
  // here on only the deleter may remove the packs: what is left of a checkpoint that was committed and
  // removed can still be given up, while newer ones share them.
  part.packs->keep();
  publish_file(*disk_, paths::manifest(id, header_.rank), part.manifest.serialize());
  delivered_ = true;
}

void JointCommit::commit(Pacer& pacer) {
  const CheckpointId& id = header_.id;
  const Assignment assignment = Assignment::read(*disk_, id).value_or(Assignment{});
  HashSet lent;
  for (const auto& lender : assignment.lenders) lent.insert(lender.hash);
  Tally tally(std::move(lent));
  for (std::uint32_t rank = 0; rank < header_.world_size; ++rank) {
    const std::string path = paths::manifest(id, rank);
    const auto bytes = read_file(*disk_, path, limits::kManifestBytes);
    if (!bytes) fail(ErrorCode::corrupt, disk_->label(path), " is missing");
    const Manifest manifest = Manifest::parse(*bytes, disk_->label(path));
    const SnapshotHeader& header = manifest.header;
    if (header.id != id || header.nonce != header_.nonce || header.rank != rank ||
        header.world_size != header_.world_size) {
      fail(ErrorCode::corrupt, disk_->label(path), " belongs to another checkpoint");
    }
    tally.add(manifest, *bytes);
    pacer.on_progress();
  }
  const auto [record, shared] = tally.finish();
  for (const auto& [name, size_bytes] : record.packs) check_pack_size(*disk_, name, size_bytes);
  // This also syncs the manifests' names, which their ranks may not have lived to do.
  publish_file(*disk_, paths::shared(id), shared);
  if (read_file(*disk_, paths::shared(id), limits::kManifestBytes) != shared)
    fail(ErrorCode::corrupt, disk_->label(paths::shared(id)), " does not hold what was written");
  if (disk_->exists(paths::given_up(id))) return;
  linking_ = true;
  linked_ = publish_file(*disk_, paths::record(id), record.serialize());
  linking_ = false;
}

void JointCommit::clean_up(Fate fate) {
  const CheckpointId& id = header_.id;
  if (fate == Fate::given_up) {
    give_up(*disk_, id);
    return;
  }
  if (fate == Fate::committed && !disk_->exists(paths::witness(id))) {
    // After a failed sync, a second sync of the same entry would prove nothing.
    if (const auto record = linking_ ? read_record(*disk_, id) : std::nullopt)
      replace_file(*disk_, paths::record(id), record->serialize());
    disk_->sync_directory(paths::checkpoint(id));
    // Any other rank may be so late that the checkpoint is being removed.
    if (header_.rank == 0 || linked_) touch_file(*disk_, paths::witness(id));
  }
  disk_->remove(paths::offer(id, header_.rank));
  if (header_.rank == 0) disk_->remove(paths::assignment(id));
}

bool give_up(Disk& disk, const CheckpointId& id) {
  if (!disk.exists(paths::given_up(id))) {
    if (!disk.exists(paths::checkpoint(id)) || disk.exists(paths::witness(id)) ||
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
    disk.make_directory(paths::attempt(id.attempt));
    touch_file(disk, paths::given_up(id));
    disk.sync_directory(paths::attempt(id.attempt));
  }
  clear_checkpoint(disk, id, paths::record(id));
  return true;
}

std::vector<Call> read_calls(Disk& disk, std::uint32_t attempt) {
  try {
    return read_sealed<std::vector<Call>>(disk, paths::calls(attempt), kCallsMagic)
        .value_or(std::vector<Call>{});
  } catch (const CorruptCheckpoint&) {
    return {};  // whoever still waits will post again
  }
}

void post_call(Disk& disk, const Call& call) {
  std::vector<Call> calls = read_calls(disk, call.id.attempt);
  if (std::find(calls.begin(), calls.end(), call) != calls.end()) return;
  if (calls.size() >= kMostCalls) calls.erase(calls.begin());
  calls.push_back(call);
  replace_hint(disk, paths::calls(call.id.attempt), seal(kCallsMagic, calls));
}

}  // namespace ckptd
