#include "store/chunks/writer.hpp"

#include <algorithm>
#include <atomic>

#include "common/os/system.hpp"
#include "common/state/dtype.hpp"
#include "store/chunks/chunk_reader.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kLeastCodedBytes = 256;
constexpr std::size_t kLeastDifferenceBytes = 4 * kKiB;
// A difference ties its chunk to a second pack, so it must win by more than the sample's noise.
constexpr double kDifferenceMargin = 0.985;
// "auto" takes a difference only if it and its base together read about as fast as the raw chunk.
constexpr double kAutoReadLimit = 1.05;
// "auto" reads bases only once coding has kept up with the disk for this many chunks in a row...
constexpr int kAutoStreak = 16;
// ...and may read this share of the state in bases that turn out not to pay.
constexpr double kAutoWasteShare = 0.02;

// The pieces of a chunk that lie in the parent's packs, whose numbers differ from the new packs'.
struct Inherited {
  bool piece = false;
  bool base = false;
};

struct Job {
  Disk& disk;
  const ChunkSource& source;
  const Parent* parent;
  const HashSet& borrowed;
  NewPacks& packs;
  const WriteOptions& options;
  Pacer& pacer;
  std::vector<ChunkPlace> places = chunk_places(source.description().arrays);
  std::vector<Chunk> chunks = std::vector<Chunk>(places.size());
  std::vector<Inherited> inherited = std::vector<Inherited>(places.size());
  std::vector<std::uint8_t> nonfinite = std::vector<std::uint8_t>(places.size());
  std::optional<PackFiles> parent_files;
  std::atomic<std::size_t> next = 0;
};

class Worker {
 public:
  Worker(Job& job, bool has_spare_core)
      : job_(job),
        has_spare_core_(has_spare_core),
        base_buffer_(ChunkFetcher::kBufferBytes),
        out_(job.disk, job.packs, [&job](std::uint64_t size) { job.pacer.before_write(size); }) {}

  void run() {
    for (std::size_t index = job_.next++; index < job_.places.size(); index = job_.next++) {
      store(index);
      job_.pacer.on_progress();
    }
    out_.finish();
  }

 private:
  void store(std::size_t index) {
    const ChunkPlace& place = job_.places[index];
    const Array& array = job_.source.description().arrays[place.array];
    const auto known = job_.source.facts(place);
    auto data = known ? std::span<const std::byte>() : job_.source.read(place, source_buffer_);
    const ChunkFacts facts = known ? *known : examine(array.dtype, data);
    Chunk& chunk = job_.chunks[index];
    chunk.piece.hash = facts.hash;
    job_.nonfinite[index] = facts.has_nonfinite ? 1 : 0;

    if (job_.source.lacks(place) || job_.borrowed.contains(chunk.piece.hash)) {
      chunk.piece.encoding = Encoding::borrowed;
      return;
    }
    const Chunk* twin = job_.parent != nullptr ? job_.parent->with_hash(chunk.piece.hash) : nullptr;
    if (twin != nullptr && job_.parent->usable(*twin)) {
      chunk = *twin;
      job_.inherited[index] = {true, true};
      return;
    }
    if (known) data = job_.source.read(place, source_buffer_);
    const Chunk* before =
        job_.parent != nullptr && twin == nullptr ? job_.parent->at(array, place.offset) : nullptr;
    Lane lane = before != nullptr && before->base ? Lane::bases : Lane::changing;
    if (twin != nullptr) lane = Lane::settled;

    const std::size_t width = traits_of(array.dtype).lane_bytes;
    if (has_time_to_code() && data.size() >= kLeastCodedBytes) {
      if (before != nullptr && store_difference(index, width, data, *before)) return;
      if (const auto coded = codec_.encode(width, data, nullptr)) {
        chunk.piece.encoding = Encoding::planes;
        return out_.append(lane, *coded, false, chunk.piece);
      }
    }
    out_.append(lane, data, data.data() != source_buffer_.data(), chunk.piece);
  }

  bool has_time_to_code() {
    if (job_.options.compression != Compression::automatic)
      return job_.options.compression == Compression::max;
    // A rate cap also leaves time for coding. It does not count towards the streak that allows differences,
    // since those need reads, and a cap says nothing of how fast these are.
    const bool behind = has_spare_core_ && out_.disk_is_behind();
    streak_ = behind ? std::min(streak_ + 1, kAutoStreak) : 0;
    return behind || job_.pacer.would_wait();
  }

  bool store_difference(std::size_t index, std::size_t width, std::span<const std::byte> data,
                        const Chunk& before) {
    Base base = before.base.value_or(Base{before.piece});
    if (data.size() < kLeastDifferenceBytes || !job_.parent->usable(base.piece)) return false;
    const auto raw_bytes = static_cast<double>(data.size());
    const double base_bytes = base.piece.size_bytes;
    // Differences grow as the base ages. Once one costs more than the mean of the base and those so far, a
    // new base is cheaper in the long run.
    double limit = (base_bytes + static_cast<double>(base.difference_bytes)) / (base.differences + 1.0);
    if (job_.options.compression == Compression::automatic) {
      waste_credit_ += kAutoWasteShare * raw_bytes;
      if (streak_ < kAutoStreak || waste_credit_ < 0) return false;
      limit = std::min(limit, kAutoReadLimit * raw_bytes - base_bytes);
    }
    limit = std::min(limit, kDifferenceMargin * raw_bytes * codec_.estimate(width, data, nullptr));

    ChunkFetcher fetcher(*job_.parent_files, out_.transfers(), codec_, base_buffer_.bytes());
    const std::byte* old = fetcher.fetch(base.piece, data.size()).data();
    const auto coded = raw_bytes * codec_.estimate(width, data, old) < limit ? codec_.encode(width, data, old)
                                                                             : std::nullopt;
    if (!coded || static_cast<double>(coded->size()) * kDifferenceMargin > limit) {
      waste_credit_ -= base_bytes;
      return false;
    }
    ++base.differences;
    base.difference_bytes += coded->size();
    Chunk& chunk = job_.chunks[index];
    chunk.base = base;
    chunk.piece.encoding = Encoding::difference;
    job_.inherited[index].base = true;
    out_.append(Lane::changing, *coded, false, chunk.piece);
    return true;
  }

  Job& job_;
  bool has_spare_core_;
  Codec codec_;
  IoBuffer base_buffer_;
  std::vector<std::byte> source_buffer_;
  PackWriter out_;
  int streak_ = 0;
  double waste_credit_ = 0;
};

// Appends the parent's packs that are still needed, and renumbers the pieces in them.
void adopt_packs(const Job& job, Manifest& manifest) {
  std::map<std::uint32_t, std::uint32_t> numbers;
  const auto adopt = [&](Piece& piece) {
    const auto [number, added] = numbers.try_emplace(piece.pack, manifest.packs.size());
    if (added) manifest.packs.push_back(job.parent->manifest().packs[piece.pack]);
    piece.pack = number->second;
  };
  for (std::size_t i = 0; i < manifest.chunks.size(); ++i) {
    Chunk& chunk = manifest.chunks[i];
    if (job.inherited[i].piece) adopt(chunk.piece);
    if (job.inherited[i].base && chunk.base) adopt(chunk.base->piece);
  }
}

}  // namespace

Manifest write_chunks(Disk& disk, const ChunkSource& source, const Parent* parent, const HashSet& borrowed,
                      NewPacks& packs, const WriteOptions& options, Pacer& pacer) {
  Job job{disk, source, parent, borrowed, packs, options, pacer};
  if (parent != nullptr) job.parent_files.emplace(disk, parent->manifest().packs);
  const unsigned threads = options.threads > 0 ? options.threads : std::clamp(usable_cores() / 4, 2U, 4U);
  run_parallel(std::min<std::uint64_t>(threads, 1 + source.header().data_bytes / (4 * kChunkBytes)),
               [&job](unsigned worker) {
                 try {
                   // The kernel needs a core to keep the disk going, so coding must not take them all.
                   Worker(job, worker == 0 || worker + 1 < usable_cores()).run();
                 } catch (...) {
                   job.next = job.places.size();
                   throw;
                 }
               });

  Manifest manifest{source.header(),
                    source.description(),
                    packs.finish([&pacer] { pacer.on_progress(); }),
                    std::move(job.chunks),
                    {}};
  adopt_packs(job, manifest);
  for (std::size_t i = 0; i < job.places.size(); ++i) {
    const auto array = static_cast<std::uint32_t>(job.places[i].array);
    auto& flagged = manifest.nonfinite_arrays;
    if (job.nonfinite[i] != 0 && (flagged.empty() || flagged.back() != array)) flagged.push_back(array);
  }
  return manifest;
}

}  // namespace ckptd
