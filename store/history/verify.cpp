#include "store/history/verify.hpp"

#include <atomic>

#include "common/os/mutex.hpp"
#include "store/chunks/chunk_reader.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {
namespace {

// For each pack, the offsets of some of its pieces.
using PieceSet = std::map<std::string, std::set<std::uint64_t>>;

class Verifier {
 public:
  Verifier(Disk& disk, const VerifyProgress& on_progress) : disk_(disk), on_progress_(on_progress) {}

  Verdict run() {
    try {
      RunFile::read(disk_);
    } catch (const CorruptCheckpoint& error) {
      verdict_.other_faults.emplace_back(error.what());
    }
    const History history = History::read(disk_);
    for (const auto& [id, fault] : history.damaged) verdict_.damaged[id].faults = {fault};
    std::set<std::string> named;
    for (const auto& [id, entry] : history.entries) total_bytes_ += entry.record.raw_bytes;
    for (const auto& [id, entry] : history.entries) {
      const std::uint64_t after_bytes = done_bytes_ + entry.record.raw_bytes;
      check(entry.record);
      done_bytes_ = after_bytes;  // shared chunks were not read again
      report();
      for (const auto& [name, size] : entry.record.packs) named.insert(name);
    }
    for (const CheckpointId& id : history.unfinished) verdict_.leftovers.push_back(paths::checkpoint(id));
    for (const std::string& name : disk_.list(paths::kPacks)) {
      const auto owner = pack_owner(name);
      if (owner && !named.contains(name) && history.damaged.lower_bound(*owner) == history.damaged.end()) {
        verdict_.leftovers.push_back(paths::pack(name));
      }
    }
    return std::move(verdict_);
  }

 private:
  void report() const {
    if (on_progress_) on_progress_(done_bytes_, total_bytes_);
  }

  void check(const Record& record) {
    Damage damage;
    std::set<std::string> packs;
    try {
      const ManifestReader manifests(disk_, record);
      for (std::uint32_t rank = 0; rank < record.manifests.size(); ++rank)
        check(manifests.read(rank), damage, packs);
    } catch (const CorruptCheckpoint& error) {
      damage.faults.insert(error.what());
    }
    if (damage.faults.empty()) {
      verdict_.whole.push_back(record.id);
    } else if (disk_.exists(paths::record(record.id))) {  // otherwise a live job has removed it meanwhile
      verdict_.damaged[record.id] = std::move(damage);
      verdict_.damaged_packs.merge(packs);
    }
  }

  void check(const Manifest& manifest, Damage& damage, std::set<std::string>& packs) {
    Mutex mutex;  // guards `failed`, `packs` and `damage` while chunks are read
    const auto offsets = [&](PieceSet & set, const Piece& piece) -> auto& {
      return set[manifest.packs[piece.pack].name];
    };
    std::set<std::size_t> failed;
    read_chunks(disk_, manifest,
                {.wanted =
                     [&](std::size_t index, const ChunkPlace&) {
                       const Piece& piece = manifest.chunks[index].piece;
                       return !offsets(sound_, piece).contains(piece.offset);
                     },
                 .deliver = [this](const ChunkPlace&,
                                   std::span<const std::byte> bytes) { done_bytes_ += bytes.size(); },
                 .on_damage =
                     [&](std::size_t index, const ChunkPlace& place, const DamagedPack& fault) {
                       const Lock lock(mutex);
                       failed.insert(index);
                       if (packs.insert(fault.pack()).second) damage.faults.insert(fault.what());
                       damage.tensors.insert(manifest.description.arrays[place.array].name);
                     },
                 .poll = [this] { report(); }});
    for (std::size_t index = 0; index < manifest.chunks.size(); ++index) {
      const Chunk& chunk = manifest.chunks[index];
      if (!failed.contains(index)) offsets(sound_, chunk.piece).insert(chunk.piece.offset);
      for_each_piece(chunk, [&](const Piece& piece) {
        if (offsets(counted_, piece).insert(piece.offset).second) verdict_.needed_bytes += piece.size_bytes;
      });
    }
  }

  Disk& disk_;
  const VerifyProgress& on_progress_;
  std::atomic<std::uint64_t> done_bytes_ = 0;
  std::uint64_t total_bytes_ = 0;
  Verdict verdict_;
  PieceSet sound_;
  PieceSet counted_;
};

}  // namespace

Verdict verify_run(Disk& disk, const VerifyProgress& on_progress) {
  return Verifier(disk, on_progress).run();
}

}  // namespace ckptd
