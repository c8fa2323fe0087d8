#include "libclient/peers/held_part.hpp"

#include <algorithm>

#include "libclient/peers/context.hpp"
#include "libclient/session/copy.hpp"
#include "store/format/history.hpp"

namespace ckptd {

Contents Contents::parse(std::string_view bytes) {
  auto contents = decode<Contents>(bytes);
  const auto& [header, description, chunks, nonfinite_arrays, healthy] = contents;
  description.validate(header.data_bytes);
  std::uint64_t count = 0;
  for (const Array& array : description.arrays)
    count += round_up(array.size_bytes(), kChunkBytes) / kChunkBytes;
  const bool is_sound =
      header.has_possible_ranks() && count == chunks.size() &&
      std::ranges::all_of(
          chunks, [&](const Item& item) { return item.lender.value_or(0) < contents.header.world_size; }) &&
      std::ranges::all_of(nonfinite_arrays,
                          [&](std::uint32_t array) { return array < contents.description.arrays.size(); });
  if (!is_sound) fail(ErrorCode::corrupt, "another rank's list of its chunks does not add up");
  return contents;
}

Contents Contents::of(const Manifest& manifest) {
  Contents contents{manifest.header, manifest.description, {}, manifest.nonfinite_arrays, manifest.healthy};
  for (const Chunk& chunk : manifest.chunks) contents.chunks.push_back({chunk.piece.hash});
  return contents;
}

Manifest Contents::manifest() const {
  Manifest manifest{.header = header.in_job(),
                    .description = description,
                    .nonfinite_arrays = nonfinite_arrays,
                    .healthy = healthy};
  for (const Item& item : chunks) manifest.chunks.push_back({{.hash = item.hash}});
  return manifest;
}

std::span<std::byte> adjacent_bytes(const ChunkTable& table, ChunkNumbers chunks) {
  const ChunkRef& first = table.refs[chunks.front()];
  std::uint64_t size_bytes = 0;
  for (const std::size_t chunk : chunks) {
    const ChunkRef& ref = table.refs[chunk];
    if (ref.place != ChunkRef::Place::block || ref.block != first.block ||
        ref.offset != first.offset + size_bytes)
      return {};
    size_bytes += ref.size_bytes;
  }
  return table.blocks[first.block]->payload().subspan(first.offset, size_bytes);
}

void check_chunk(const Contents& contents, const ChunkPlace& place, std::span<const std::byte> bytes,
                 std::string_view where) {
  if (hash_of(bytes) == contents.chunks[place.index].hash) return;
  fail(ErrorCode::corrupt, "tensor ", in_quotes(contents.description.arrays[place.array].name), " of rank ",
       contents.header.rank_in_job(), " fails its checksum in the copy ", where);
}

ChunkIndex index_by_hash(const ChunkTable& table) {
  ChunkIndex index;
  for (std::size_t i = 0; i < table.refs.size(); ++i) {
    const ChunkRef& ref = table.refs[i];
    if (ref.facts() && (!ref.is_borrowed() || !index.contains(ref.hash))) index[ref.hash] = i;
  }
  return index;
}

void HeldPart::copy(ChunkNumbers chunks, std::span<std::byte> to) const {
  std::unordered_map<std::size_t, std::size_t> offsets;
  for (std::size_t offset = 0; const std::size_t chunk : chunks)
    offsets[chunk] = std::exchange(offset, offset + places_[chunk].size_bytes);
  read({.wanted = [&offsets](std::size_t chunk, const ChunkPlace&) { return offsets.contains(chunk); },
        .deliver =
            [&](const ChunkPlace& place, std::span<const std::byte> bytes) {
              std::ranges::copy(bytes, to.subspan(offsets.at(place.index)).begin());
            }});
}

void MemoryPart::examine_all(Snapshot& snapshot, unsigned threads) {
  ChunkTable& table = snapshot.chunks;
  const auto& arrays = snapshot.description.arrays;
  auto places = chunk_places(arrays);
  std::erase_if(places,
                [&table](const ChunkPlace& place) { return table.refs[place.index].facts().has_value(); });
  for_each_in_parallel(places, table, threads, [&](const ChunkPlace& place, unsigned) {
    table.refs[place.index].set_facts(examine(arrays[place.array].dtype, table.bytes_of(place.index)));
  });
}

std::shared_ptr<MemoryPart> MemoryPart::open(const SlotView& view, const Segments& pool,
                                             const Options& options) {
  const auto is_there = [&view] { return view.slot->header(view.state.sequence).has_value(); };
  Snapshot snapshot;
  try {
    snapshot = view.slot->snapshot(pool);
  } catch (const CorruptCheckpoint&) {
    if (is_there()) throw;
  }
  if (!is_there()) return nullptr;
  examine_all(snapshot, options.threads);
  // Its memory is reused only after its slot has changed, so these are the hashes of what was saved.
  if (!is_there()) return nullptr;
  ChunkTable& table = snapshot.chunks;
  if (options.resolve) options.resolve(table);

  Contents contents{snapshot.header, std::move(snapshot.description)};
  auto& nonfinite = contents.nonfinite_arrays;
  for (const ChunkPlace& place : chunk_places(contents.description.arrays)) {
    const ChunkRef& ref = table.refs[place.index];
    const bool has_nonfinite = ref.known == ChunkRef::Known::nonfinite;
    contents.chunks.push_back({ref.hash, has_nonfinite});
    if (ref.is_borrowed()) contents.chunks.back().lender = static_cast<std::uint32_t>(ref.offset);
    if (has_nonfinite && (nonfinite.empty() || nonfinite.back() != place.array))
      nonfinite.push_back(place.array);
  }
  if (options.disk != nullptr)
    contents.healthy = is_healthy(*options.disk, contents.header, contents.description, nullptr, nonfinite);
  return std::make_shared<MemoryPart>(std::move(contents), std::move(table), options.threads);
}

void MemoryPart::read(const ReadOptions& options) const {
  auto wanted = places();
  if (options.wanted)
    std::erase_if(wanted, [&](const ChunkPlace& place) { return !options.wanted(place.index, place); });
  // The check comes last, since the slot may be reused during the delivery.
  for_each_in_parallel(wanted, table_, threads_, [&](const ChunkPlace& place, unsigned) {
    const auto bytes = table_.bytes_of(place.index);
    options.deliver(place, bytes);
    check_chunk(contents(), place, bytes, "in this node's memory");
  });
}

void MemoryPart::copy(ChunkNumbers chunks, std::span<std::byte> to) const {
  for (const std::size_t chunk : chunks) {
    if (!table_.refs[chunk].is_borrowed()) std::ranges::copy(table_.bytes_of(chunk), to.begin());
    to = to.subspan(table_.refs[chunk].size_bytes);
  }
}

void DiskPart::read(const ReadOptions& options) const {
  if (before_read_) {
    std::set<std::string> packs;
    for (const ChunkPlace& place : places()) {
      if (options.wanted && !options.wanted(place.index, place)) continue;
      for_each_piece(manifest_.chunks[place.index],
                     [&](const Piece& piece) { packs.insert(manifest_.packs[piece.pack].name); });
    }
    before_read_(packs);
  }
  try {
    read_chunks(*disk_, manifest_, options);
  } catch (const DamagedPack& damage) {
    // So no new checkpoint shares it, and retention does not count on it.
    failure_in([&] { mark_damaged(*disk_, damage.pack()); });
    throw;
  }
}

}  // namespace ckptd
