#include "store/history/scrub.hpp"

#include "store/chunks/chunk_reader.hpp"
#include "store/format/files.hpp"

namespace ckptd {

void Scrub::note(Disk& disk, const std::string& subject, const std::string& fault, Findings& findings) {
  // Retention may have removed the checkpoint meanwhile.
  if (!disk.exists(paths::commit_marker(left_.back())) || disk.exists(paths::tombstone(left_.back()))) return;
  if (pack_owner(subject)) mark_damaged(disk, subject);
  if (reported_.insert(subject).second) findings.faults.push_back(fault);
}

void Scrub::take_next_part(Disk& disk, Findings& findings) {
  part_ = {};
  next_chunk_ = 0;
  if (left_.empty()) {
    left_ = list_checkpoints(disk);
    seen_.clear();
    if (left_.empty()) return;
  }
  try {
    const auto record = read_record(disk, left_.back());
    if (record && next_rank_ < record->manifests.size()) {
      part_ = read_manifest(disk, *record, next_rank_++);
      return;
    }
  } catch (const CorruptCheckpoint& error) {
    note(disk, left_.back().name(), error.what(), findings);
  }
  left_.pop_back();
  next_rank_ = 0;
}

Scrub::Findings Scrub::advance(Disk& disk, std::uint64_t about_bytes) {
  Findings findings;
  if (next_chunk_ == part_.chunks.size()) take_next_part(disk, findings);
  std::unordered_set<std::size_t> wanted;
  for (; next_chunk_ < part_.chunks.size() && findings.read_bytes < about_bytes; ++next_chunk_) {
    const Chunk& chunk = part_.chunks[next_chunk_];
    if (!seen_.insert(HashBits()(hash_of(cat(part_.packs[chunk.piece.pack].name, chunk.piece.offset))))
             .second)
      continue;
    wanted.insert(next_chunk_);
    for_each_piece(chunk, [&findings](const Piece& piece) { findings.read_bytes += piece.size_bytes; });
  }
  if (wanted.empty()) return findings;
  read_chunks(
      disk, part_,
      {.threads = 1,
       .wanted = [&wanted](std::size_t chunk, const ChunkPlace&) { return wanted.contains(chunk); },
       .on_damage = [&](std::size_t, const ChunkPlace&,
                        const DamagedPack& damage) { note(disk, damage.pack(), damage.what(), findings); }});
  return findings;
}

}  // namespace ckptd
