#include "store/chunks/chunk_reader.hpp"

#include <algorithm>
#include <atomic>
#include <deque>

#include "common/os/system.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kOpenPacks = 128;
constexpr std::size_t kReadsPerThread = 8;
constexpr std::size_t kLargestGap = 64 * kKiB;

// Chunks that one read delivers, or one difference with the read for its base.
struct Batch {
  Extent extent;
  std::optional<Extent> base;
  std::vector<std::size_t> chunks;
  std::vector<std::span<std::byte>> buffers;
  int reads_left = 0;
};

class ParallelRead {
 public:
  ParallelRead(Disk& disk, const Manifest& manifest, const ReadOptions& options)
      : disk_(disk),
        manifest_(manifest),
        options_(options),
        files_(disk, manifest.packs),
        places_(chunk_places(manifest.description.arrays)) {
    plan();
  }

  void run() {
    const unsigned threads = options_.threads > 0 ? options_.threads : std::clamp(usable_cores(), 2U, 4U);
    if (batches_.empty()) return;
    run_parallel(std::min<std::size_t>(threads, batches_.size()), [this](unsigned worker) {
      try {
        work(worker == 0);
      } catch (...) {
        next_ = batches_.size();
        throw;
      }
    });
  }

 private:
  void plan() {
    std::vector<std::size_t> order;
    for (std::size_t i = 0; i < places_.size(); ++i) {
      if (!options_.wanted || options_.wanted(i, places_[i])) order.push_back(i);
    }
    const auto position = [this](std::size_t i) {
      return std::pair(manifest_.chunks[i].piece.pack, manifest_.chunks[i].piece.offset);
    };
    std::sort(order.begin(), order.end(), [&](auto a, auto b) { return position(a) < position(b); });
    for (const std::size_t i : order) {
      const Chunk& chunk = manifest_.chunks[i];
      if (chunk.base || batches_.empty() || batches_.back().base ||
          !batches_.back().extent.absorb(chunk.piece)) {
        batches_.push_back({Extent(chunk.piece)});
        if (chunk.base) batches_.back().base.emplace(chunk.base->piece);
      }
      batches_.back().chunks.push_back(i);
    }
  }

  void work(bool polls) {
    const IoBuffer memory(kReadsPerThread * Extent::kMaxBytes + 2 * kChunkBytes);
    const auto scratch = memory.bytes().last(2 * kChunkBytes);
    std::vector<std::span<std::byte>> buffers;
    for (std::size_t i = kReadsPerThread; i-- > 0;) {
      buffers.push_back(memory.bytes().subspan(i * Extent::kMaxBytes, Extent::kMaxBytes));
    }
    Codec codec;
    std::deque<Batch*> arrived;
    Transfers transfers(disk_, kReadsPerThread);
    const auto start = [&](Batch& batch, Extent& extent) {
      batch.buffers.push_back(buffers.back());
      buffers.pop_back();
      extent.read(files_, transfers, batch.buffers.back(), [&arrived, &batch] {
        if (--batch.reads_left == 0) arrived.push_back(&batch);
      });
    };
    while (true) {
      if (polls && options_.poll) options_.poll();
      while (buffers.size() >= 2) {
        const std::size_t index = next_++;
        if (index >= batches_.size()) break;
        Batch& batch = batches_[index];
        batch.reads_left = batch.base ? 2 : 1;
        start(batch, batch.extent);
        if (batch.base) start(batch, *batch.base);
      }
      if (arrived.empty()) {
        if (!transfers.finish_one(true)) return;
        continue;
      }
      const Batch& batch = *arrived.front();
      arrived.pop_front();
      for (const std::size_t chunk : batch.chunks) deliver(batch, chunk, codec, scratch);
      buffers.insert(buffers.end(), batch.buffers.begin(), batch.buffers.end());
    }
  }

  void deliver(const Batch& batch, std::size_t index, Codec& codec, std::span<std::byte> scratch) {
    const Chunk& chunk = manifest_.chunks[index];
    const ChunkPlace& place = places_[index];
    try {
      const std::byte* base = nullptr;
      if (batch.base) {
        base = open_piece(files_, codec, *batch.base, chunk.base->piece, nullptr,
                          scratch.subspan(kChunkBytes, place.size_bytes))
                   .data();
      }
      const auto bytes =
          open_piece(files_, codec, batch.extent, chunk.piece, base, scratch.first(place.size_bytes));
      if (options_.deliver) options_.deliver(place, bytes);
    } catch (const DamagedPack& damage) {
      if (!options_.on_damage) {
        const std::string& tensor = manifest_.description.arrays[place.array].name;
        throw DamagedPack(damage.pack(), cat("cannot read tensor ", in_quotes(tensor), ": ", damage.what()));
      }
      options_.on_damage(index, place, damage);
    }
  }

  Disk& disk_;
  const Manifest& manifest_;
  const ReadOptions& options_;
  PackFiles files_;
  std::vector<ChunkPlace> places_;
  std::vector<Batch> batches_;
  std::atomic<std::size_t> next_ = 0;
};

}  // namespace

std::shared_ptr<File> PackFiles::get(std::uint32_t pack) {
  const Lock lock(mutex_);
  if (const auto found = open_.find(pack); found != open_.end()) return found->second;
  if (open_.size() == kOpenPacks) open_.clear();
  return open_[pack] = disk_.open(paths::pack(packs_[pack].name), true);
}

void PackFiles::damaged(const Piece& piece, std::string_view how) const {
  const std::string& name = packs_[piece.pack].name;
  throw DamagedPack(name, cat(disk_.label(paths::pack(name)), " ", how));
}

Extent::Extent(const Piece& first)
    : pack(first.pack),
      begin(first.offset / kBlockBytes * kBlockBytes),
      end(round_up(first.offset + first.size_bytes, kBlockBytes)) {}

bool Extent::absorb(const Piece& piece) {
  const Extent other(piece);
  if (other.pack != pack || other.begin < begin || other.begin > end + kLargestGap ||
      other.end - begin > kMaxBytes) {
    return false;
  }
  end = std::max(end, other.end);
  return true;
}

void Extent::read(PackFiles& files, Transfers& transfers, std::span<std::byte> buffer,
                  const std::function<void()>& done) {
  data = buffer.data();
  auto file = files.get(pack);
  if (!file) {
    result = -ENOENT;
    return done();
  }
  transfers.read(std::move(file), begin, buffer.first(end - begin), [this, done](std::int64_t moved) {
    result = moved;
    done();
  });
}

std::span<const std::byte> open_piece(PackFiles& files, Codec& codec, const Extent& extent,
                                      const Piece& piece, const std::byte* base,
                                      std::span<std::byte> scratch) {
  if (extent.result == -ENOENT || extent.result == -ESTALE) files.damaged(piece, "is missing");
  if (extent.result == -EIO) files.damaged(piece, cat("cannot be read by the disk at byte ", piece.offset));
  if (extent.result < 0) {
    throw SystemError(static_cast<int>(-extent.result), cat("cannot read ", files.get(piece.pack)->label()));
  }
  const std::uint64_t start = piece.offset - extent.begin;
  if (std::cmp_less(extent.result, start + piece.size_bytes)) files.damaged(piece, "is cut short");
  std::span<const std::byte> bytes(extent.data + start, piece.size_bytes);
  if (piece.encoding != Encoding::raw) {
    try {
      codec.decode(bytes, base, scratch);
    } catch (const CorruptCheckpoint&) {
      files.damaged(piece, cat("cannot be decoded at byte ", piece.offset));
    }
    bytes = scratch;
  }
  if (hash_of(bytes) != piece.hash) files.damaged(piece, cat("fails its checksum at byte ", piece.offset));
  return bytes;
}

std::span<const std::byte> ChunkFetcher::fetch(const Piece& piece, std::size_t size_bytes,
                                               const std::byte* base) {
  Extent extent(piece);
  bool done = false;
  extent.read(files_, transfers_, buffer_, [&done] { done = true; });
  while (!done) transfers_.finish_one(true);
  return open_piece(files_, codec_, extent, piece, base, buffer_.subspan(Extent::kMaxBytes, size_bytes));
}

void read_chunks(Disk& disk, const Manifest& manifest, const ReadOptions& options) {
  ParallelRead(disk, manifest, options).run();
}

}  // namespace ckptd
