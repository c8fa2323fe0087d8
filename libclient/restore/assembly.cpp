#include "libclient/restore/assembly.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "ckptd/shards.hpp"
#include "common/state/tree.hpp"
#include "store/chunks/chunk_reader.hpp"

namespace ckptd {
namespace {

constexpr std::uint64_t kCompareBytes = 16 * kMiB;

// The part of `target` that `array` holds, if any.
std::optional<Fill> fill_from(const Array& array, std::size_t index, const Tensor& target) {
  if (array.shape == target.shape && array.offset == target.offset) return Fill{index, target};
  auto common = intersect(box_of(array), box_of(target));
  if (!common) return std::nullopt;
  Tensor view = view_of_box(target, *common);
  for (std::size_t d = 0; d < array.offset.size(); ++d) common->offset[d] -= array.offset[d];
  return Fill{index, std::move(view), std::move(common)};
}

}  // namespace

Assembly::Assembly(Disk& disk, std::vector<Part> parts, const Viewer& viewer)
    : merged(merge_parts(parts, viewer)), disk_(&disk), parts_(std::move(parts)) {}

Assembly Assembly::open(Disk& disk, const Record& record, const Viewer& viewer) {
  const auto stored = StoredParts::around(disk, record);
  if (!stored.is_complete()) fail(ErrorCode::not_found, stored.explain_gap(disk));
  return open(disk, stored, viewer, RankSet::all(record.size_of_job()));
}

Assembly Assembly::open(Disk& disk, const StoredParts& stored, const Viewer& viewer, const RankSet& ranks) {
  std::vector<Part> parts;
  for (const std::uint32_t rank : ranks.list())
    parts.push_back({.manifest = stored.read(rank), .disk = stored.disk_of(rank)});
  return {disk, std::move(parts), viewer};
}

const Array& Assembly::array_of(const Whole::Holder& holder) const {
  return parts_[holder.part].manifest.description.arrays[holder.array];
}

const Array& Assembly::array_of(std::size_t whole) const { return array_of(merged.wholes[whole].holders[0]); }

Hash Assembly::digest(std::size_t whole) const {
  digests_.resize(parts_.size());
  Encoder encoder;
  for (const auto& [part, array] : merged.wholes[whole].holders) {
    if (digests_[part].empty()) digests_[part] = parts_[part].array_digests();
    encoder(digests_[part][array]);
  }
  return hash_of(encoder.take());
}

bool Assembly::has_nonfinite(std::size_t whole) const {
  return std::ranges::any_of(merged.wholes[whole].holders, [this](const Whole::Holder& holder) {
    return std::ranges::binary_search(parts_[holder.part].manifest.nonfinite_arrays, holder.array);
  });
}

void Assembly::check(std::size_t whole, const Box& box) const {
  const auto& [holders, inconsistent] = merged.wholes[whole];
  const Array& first = array_of(whole);
  const auto refuse = [&first](const auto&... why) {
    throw StateMismatch({cat(path_label(first.name), why...)});
  };
  if (inconsistent) refuse(" does not have the same dtype and full shape on all the ranks that saved it");
  if (holders.size() == 1 && first.full_shape.empty()) return;
  std::vector<Box> boxes;
  std::vector<Whole::Holder> sources;
  for (const Whole::Holder& holder : holders) {
    auto common = intersect(box_of(array_of(holder)), box);
    if (!common) continue;
    boxes.push_back(std::move(*common));
    sources.push_back(holder);
  }
  if (const auto gap = find_gap(box, boxes)) refuse(" has a gap: no rank saved ", gap->describe());
  for (const auto& [a, b] : overlapping_pairs(boxes)) {
    const Box overlap = *intersect(boxes[a], boxes[b]);
    if (agree(sources[a], sources[b], overlap)) continue;
    const auto rank = [&](std::size_t i) { return parts_[sources[i].part].manifest.header.rank; };
    refuse(" has a conflict: ranks ", std::min(rank(a), rank(b)), " and ", std::max(rank(a), rank(b)),
           " saved different values for ", overlap.describe());
  }
}

bool Assembly::agree(const Whole::Holder& a, const Whole::Holder& b, const Box& box) const {
  bool equal = true;
  for_each_slab(array_of(a).dtype, box, kCompareBytes, [&](const Box& slab) {
    const auto values = [&](const Whole::Holder& holder) {
      const Array& array = array_of(holder);
      Tensor out = shard(Tensor::zeros(array.dtype, slab.shape), full_shape_of(array), slab.offset);
      read_part(holder.part, {*fill_from(array, holder.array, out)}, {}, 0);
      return out;
    };
    equal = equal &&
            std::memcmp(values(a).data, values(b).data, slab.volume() * dtype_size(array_of(a).dtype)) == 0;
  });
  return equal;
}

void Assembly::read(const std::vector<Fill>& fills, const std::function<void()>& poll,
                    unsigned copy_threads) const {
  std::map<std::uint32_t, std::vector<Fill>> by_part;
  for (const Fill& fill : fills) {
    for (const Whole::Holder& holder : merged.wholes[fill.array].holders) {
      if (auto piece = fill_from(array_of(holder), holder.array, fill.target))
        by_part[holder.part].push_back(std::move(*piece));
    }
  }
  for (const auto& [part, pieces] : by_part) read_part(part, pieces, poll, copy_threads);
}

void Assembly::read_part(std::size_t part, const std::vector<Fill>& fills, const std::function<void()>& poll,
                         unsigned copy_threads) const {
  const Part& from = parts_[part];
  Filler filler(from.manifest.description.arrays, fills);
  if (from.in_memory) {
    from.seen = filler.deliver_all(*from.in_memory, copy_threads);
  } else {
    const ReadOptions options{
        .wanted = [&filler](std::size_t, const ChunkPlace& place) { return filler.wants(place); },
        .deliver = [&filler](const ChunkPlace& place,
                             std::span<const std::byte> bytes) { filler.deliver(place, bytes); },
        .poll = poll};
    from.read ? from.read(options) : read_chunks(from.disk ? *from.disk : *disk_, from.manifest, options);
  }
  filler.finish();
}

}  // namespace ckptd
