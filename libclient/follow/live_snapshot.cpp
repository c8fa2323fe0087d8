#include "libclient/follow/live_snapshot.hpp"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "common/os/system.hpp"
#include "libclient/restore/run_history.hpp"
#include "libclient/session/copy.hpp"
#include "store/format/attempt.hpp"

namespace ckptd {
namespace {

using ChunkSpans = std::vector<std::span<const std::byte>>;

// Where each rank's chunks lie, the borrowed ones too.
std::vector<ChunkSpans> locate_chunks(const std::vector<Snapshot>& snapshots) {
  std::unordered_map<Hash, std::span<const std::byte>, HashBits> lent;
  for (const auto& [header, description, table] : snapshots) {
    for (std::size_t i = 0; snapshots.size() > 1 && i < table.refs.size(); ++i) {
      if (!table.refs[i].is_borrowed() && table.refs[i].facts())
        lent.emplace(table.refs[i].hash, table.bytes_of(i));
    }
  }
  std::vector<ChunkSpans> located;
  for (const auto& [header, description, table] : snapshots) {
    ChunkSpans& spans = located.emplace_back();
    for (const ChunkRef& ref : table.refs) {
      spans.push_back(ref.is_borrowed() ? lent[ref.hash] : table.bytes_of(spans.size()));
      if (spans.back().size() != ref.size_bytes)
        fail(ErrorCode::corrupt, "rank ", header.rank_in_job(),
             " left a chunk to a rank that does not have it");
    }
  }
  return located;
}

void hash_replicas(std::vector<Snapshot>& snapshots, LiveSnapshot::Comparing comparing) {
  const auto name_of = [comparing](const Array& array) {
    const bool counts = comparing == LiveSnapshot::Comparing::all || !array.full_shape.empty();
    return counts ? cat(encode(array.offset), array.name) : std::string();
  };
  std::unordered_map<std::string, std::size_t> holders;
  for (const Snapshot& snapshot : snapshots) {
    for (const Array& array : snapshot.description.arrays) ++holders[name_of(array)];
  }
  holders[""] = 0;
  for (Snapshot& snapshot : snapshots) {
    const auto& arrays = snapshot.description.arrays;
    ChunkTable& table = snapshot.chunks;
    auto places = chunk_places(arrays);
    std::erase_if(places, [&](const ChunkPlace& place) {
      return table.refs[place.index].facts() || holders[name_of(arrays[place.array])] < 2;
    });
    for_each_in_parallel(places, table, 0, [&](const ChunkPlace& place, unsigned) {
      table.refs[place.index].set_facts(examine(arrays[place.array].dtype, table.bytes_of(place.index)));
    });
  }
}

// A chunk that nobody has hashed gets a serial number instead, so that it equals no other.
Manifest manifest_of_snapshot(Snapshot& snapshot) {
  Manifest manifest{snapshot.header.in_job(), std::move(snapshot.description)};
  const std::uint64_t series = random_u64();
  for (const ChunkPlace& place : chunk_places(manifest.description.arrays)) {
    const auto facts = snapshot.chunks.refs[place.index].facts();
    const Hash serial = std::bit_cast<Hash>(std::array<std::uint64_t, 2>{series + place.index, series});
    manifest.chunks.push_back({{.hash = facts ? facts->hash : serial}});
    auto& nonfinite = manifest.nonfinite_arrays;
    if (facts && facts->has_nonfinite && (nonfinite.empty() || nonfinite.back() != place.array))
      nonfinite.push_back(static_cast<std::uint32_t>(place.array));
  }
  return manifest;
}

}  // namespace

Overtaken::Overtaken(const CheckpointId& id)
    : Error(ErrorCode::busy,
            cat("the trainer replaced the snapshot of step ", id.step, " while it was read")) {}

bool LiveSnapshot::belongs_to(Disk& disk) const {
  return is_live_ || knows_snapshot(disk, {.id = id_, .nonce = nonce_}, is_durable());
}

void LiveSnapshot::check() const {
  if (!std::ranges::all_of(ranks_, [this](const Rank& rank) { return holds(rank); })) throw Overtaken(id_);
}

std::vector<Snapshot> LiveSnapshot::copy_descriptions() const {
  std::vector<Snapshot> snapshots;
  check();
  try {
    for (const Rank& rank : ranks_) snapshots.push_back(rank.slot->snapshot(rank.pool));
  } catch (const Error&) {
    check();
    throw;
  }
  check();
  return snapshots;
}

std::vector<Part> LiveSnapshot::parts(Comparing comparing) const {
  std::vector<Snapshot> snapshots = copy_descriptions();
  std::vector<ChunkSpans> located = locate_chunks(snapshots);
  if (snapshots.size() > 1) {
    hash_replicas(snapshots, comparing);
    check();
  }
  const auto self = std::make_shared<const LiveSnapshot>(*this);  // it keeps every rank's memory mapped
  std::vector<Part> parts;
  for (std::size_t i = 0; i < snapshots.size(); ++i) {
    Part& part = parts.emplace_back(Part{manifest_of_snapshot(snapshots[i])});
    if (part.manifest.chunks.empty()) part.digests = array_digests(part.manifest);
    part.read = [self, i, all = chunk_places(part.manifest.description.arrays), spans = std::move(located[i]),
                 table = std::move(snapshots[i].chunks)](const ReadOptions& options) {
      std::vector<ChunkPlace> places;
      std::ranges::copy_if(all, std::back_inserter(places), [&options](const ChunkPlace& place) {
        return !options.wanted || options.wanted(place.index, place);
      });
      for_each_in_parallel(places, table, options.threads, [&](const ChunkPlace& place, unsigned) {
        if (self->holds(self->ranks_[i])) options.deliver(place, spans[place.index]);
      });
      self->check();
    };
  }
  return parts;
}

CheckpointInfo LiveSnapshot::info(Disk& disk, const std::vector<Part>& parts,
                                  std::vector<std::vector<std::uint32_t>> nonfinite) const {
  std::optional<Record> record;
  try {
    if (is_durable()) record = read_record(disk, id_);
  } catch (const CorruptCheckpoint&) {
    record.reset();  // the snapshot is none the worse for it
  }
  if (record && record->nonce == nonce_) return record->info(disk.root(), read_marks(disk, id_));
  CheckpointInfo info = info_of_snapshot(parts[0].manifest.header, parts[0].manifest.description);
  info.raw_bytes = 0;
  nonfinite.resize(parts.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Manifest& manifest = parts[i].manifest;
    std::vector<std::uint32_t> arrays;
    std::ranges::set_union(nonfinite[i], manifest.nonfinite_arrays, std::back_inserter(arrays));
    info.healthy = info.healthy && is_healthy(disk, manifest.header, manifest.description, nullptr, arrays);
    info.raw_bytes += manifest.description.raw_bytes();
  }
  return info;
}

}  // namespace ckptd
