#include "store/history/chunk_copier.hpp"

#include <algorithm>

#include "common/state/dtype.hpp"
#include "store/format/files.hpp"

namespace ckptd {

bool HeldPacks::hold(const std::string& name) {
  if (held_.contains(name)) return false;
  auto file = open(name);
  return file && held_.emplace(name, std::move(file)).second;
}

std::shared_ptr<File> HeldPacks::open(const std::string& name) const {
  const auto found = held_.find(name);
  return found != held_.end() ? found->second : disk_->open(paths::pack(name), true);
}

// The copy of one manifest's chunks. It reads them in the order in which they lie, a few extents ahead.
class ChunkCopier::Part {
 public:
  Part(ChunkCopier& copier, const HeldPacks& from, const Manifest& manifest)
      : copier_(copier),
        from_(from),
        manifest_(manifest),
        places_(chunk_places(manifest.description.arrays)),
        names_(from.disk(), manifest.packs),
        packs_(copier.to_, manifest.header, kGiB, 0),
        out_(copier.to_, packs_, [](std::uint64_t) {}),
        reads_(from.disk(), 2 * kAhead) {}

  std::vector<Pack> run() {
    plan();
    for (std::size_t done = 0, started = 0; done < batches_.size(); ++done) {
      for (; started < std::min(batches_.size(), done + kAhead); ++started) start(started);
      const Batch& batch = batches_[done];
      while (batch.reads_left > 0) reads_.finish_one(true);
      for (const std::size_t index : batch.chunks) store(batch, index);
    }
    out_.finish();
    auto written = packs_.finish([this] { copier_.on_progress_(0); });
    packs_.keep();
    return written;
  }

 private:
  static constexpr std::size_t kAhead = 4;

  // Chunks that one read delivers, or one difference with the read for its base.
  struct Batch {
    Extent extent;
    std::optional<Extent> base;
    std::vector<std::size_t> chunks;
    int reads_left = 0;
  };

  void plan() {
    std::vector<std::size_t> order;
    HashSet planned;
    std::uint64_t known_bytes = 0;
    for (std::size_t i = 0; i < places_.size(); ++i) {
      const Hash& hash = manifest_.chunks[i].piece.hash;
      if (copier_.find(hash) == nullptr && planned.insert(hash).second) {
        order.push_back(i);
      } else {
        known_bytes += places_[i].size_bytes;
      }
    }
    copier_.on_progress_(known_bytes);
    std::ranges::sort(order, {}, [this](std::size_t i) {
      return std::pair(manifest_.chunks[i].piece.pack, manifest_.chunks[i].piece.offset);
    });
    for (const std::size_t i : order) {
      const Chunk& chunk = manifest_.chunks[i];
      if (batches_.empty() || !join(batches_.back(), chunk)) {
        batches_.push_back({Extent(chunk.piece)});
        if (chunk.base) batches_.back().base.emplace(chunk.base->piece);
      }
      batches_.back().chunks.push_back(i);
    }
  }

  static bool join(Batch& batch, const Chunk& chunk) {
    return !chunk.base && !batch.base && batch.extent.absorb(chunk.piece);
  }

  void start(std::size_t number) {
    Batch& batch = batches_[number];
    const auto buffers = buffers_.bytes().subspan(number % kAhead * 2 * Extent::kMaxBytes);
    read(batch, batch.extent, buffers);
    if (batch.base) read(batch, *batch.base, buffers.subspan(Extent::kMaxBytes));
  }

  void read(Batch& batch, Extent& extent, std::span<std::byte> buffer) {
    extent.data = buffer.data();
    extent.result = -ENOENT;
    auto file = from_.open(manifest_.packs[extent.pack].name);
    if (!file) return;
    ++batch.reads_left;
    reads_.read(std::move(file), extent.begin, buffer.first(extent.end - extent.begin),
                [&batch, &extent](std::int64_t moved) {
                  extent.result = moved;
                  --batch.reads_left;
                });
  }

  std::span<const std::byte> check(const Extent& extent, const Piece& piece, const std::byte* base,
                                   std::span<std::byte> scratch) {
    if (const auto number = static_cast<int>(-extent.result);
        extent.result < 0 && number != ENOENT && number != ESTALE && number != EIO) {
      throw SystemError(number,
                        "cannot read " + from_.disk().label(paths::pack(manifest_.packs[piece.pack].name)));
    }
    return open_piece(names_, codec_, extent, piece, base, scratch);
  }

  void store(const Batch& batch, std::size_t index) {
    const Chunk& chunk = manifest_.chunks[index];
    const ChunkPlace& place = places_[index];
    const auto scratch = scratch_.bytes().first(place.size_bytes);
    copier_.on_progress_(place.size_bytes);
    if (!chunk.base || !batch.base) {
      check(batch.extent, chunk.piece, nullptr, scratch);
      append(copier_.whole_, Lane::changing, chunk.piece, bytes_of(batch.extent, chunk.piece));
      return;
    }
    const Piece& base = chunk.base->piece;
    const auto old =
        check(*batch.base, base, nullptr, scratch_.bytes().subspan(kChunkBytes, place.size_bytes));
    const auto data = check(batch.extent, chunk.piece, old.data(), scratch);
    if (copier_.whole_.contains(base.hash) || copier_.gains_[base.hash] > 0) {
      const Stored& kept = append(copier_.whole_, Lane::bases, base, bytes_of(*batch.base, base));
      append(copier_.differences_, Lane::changing, chunk.piece, bytes_of(batch.extent, chunk.piece)).base =
          &kept;
      return;
    }
    const DType dtype = manifest_.description.arrays[place.array].dtype;
    const auto coded = codec_.encode(traits_of(dtype).lane_bytes, data, nullptr);
    append(copier_.whole_, Lane::changing,
           {.encoding = coded ? Encoding::planes : Encoding::raw, .hash = chunk.piece.hash},
           coded.value_or(data));
  }

  static std::span<const std::byte> bytes_of(const Extent& extent, const Piece& piece) {
    return {extent.data + (piece.offset - extent.begin), piece.size_bytes};
  }

  Stored& append(std::unordered_map<Hash, Stored, HashBits>& index, Lane lane, const Piece& piece,
                 std::span<const std::byte> bytes) {
    const auto [entry, added] = index.try_emplace(piece.hash, Stored{copier_.packs_.size(), piece});
    if (added) out_.append(lane, bytes, false, entry->second.piece);
    return entry->second;
  }

  ChunkCopier& copier_;
  const HeldPacks& from_;
  const Manifest& manifest_;
  std::vector<ChunkPlace> places_;
  std::vector<Batch> batches_;
  PackFiles names_;  // only for the messages about damage
  Codec codec_;
  IoBuffer buffers_{2 * kAhead * Extent::kMaxBytes};
  IoBuffer scratch_{2 * kChunkBytes};
  NewPacks packs_;
  PackWriter out_;
  Transfers reads_;
};

void ChunkCopier::expect(const Manifest& manifest) {
  for (const Chunk& chunk : manifest.chunks) {
    if (!chunk.base || !expected_differences_.insert(chunk.piece.hash).second) continue;
    // Stored whole, the chunk would take about as much as its base.
    const std::int64_t whole_bytes = chunk.base->piece.size_bytes;
    gains_.try_emplace(chunk.base->piece.hash, -whole_bytes).first->second +=
        whole_bytes - chunk.piece.size_bytes;
  }
}

void ChunkCopier::copy(const HeldPacks& from, Manifest& manifest) {
  const std::vector<Pack> written = Part(*this, from, manifest).run();
  packs_.insert(packs_.end(), written.begin(), written.end());
  relocate(manifest);
}

void ChunkCopier::roll_back(std::size_t mark) {
  const auto is_later = [mark](const auto& entry) { return entry.second.first_pack >= mark; };
  std::erase_if(differences_, is_later);
  std::erase_if(whole_, is_later);
  for (; packs_.size() > mark; packs_.pop_back()) to_.remove(paths::pack(packs_.back().name));
}

const ChunkCopier::Stored* ChunkCopier::find(const Hash& hash) const {
  if (const auto found = whole_.find(hash); found != whole_.end()) return &found->second;
  const auto found = differences_.find(hash);
  return found != differences_.end() ? &found->second : nullptr;
}

void ChunkCopier::relocate(Manifest& manifest) const {
  manifest.packs.clear();
  manifest.live_bytes.clear();
  std::unordered_map<std::size_t, std::uint32_t> numbers;
  const auto piece_of = [&](const Stored& stored) {
    Piece piece = stored.piece;
    const auto [number, added] = numbers.try_emplace(stored.first_pack + piece.pack, manifest.packs.size());
    if (added) manifest.packs.push_back(packs_[number->first]);
    piece.pack = number->second;
    return piece;
  };
  for (Chunk& chunk : manifest.chunks) {
    const Stored& stored = *find(chunk.piece.hash);
    Base base = chunk.base.value_or(Base{.differences = 1, .difference_bytes = stored.piece.size_bytes});
    chunk = {piece_of(stored)};
    if (stored.base == nullptr) continue;
    base.piece = piece_of(*stored.base);
    chunk.base = base;
  }
}

}  // namespace ckptd
