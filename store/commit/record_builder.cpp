#include "store/commit/record_builder.hpp"

#include "common/state/json.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

void add_files(Record& record, const Manifest& manifest, std::string_view bytes) {
  record.manifests.push_back(to_hex(hash_of(bytes)));
  record.written_bytes += bytes.size();
  for (const Pack& pack : manifest.packs) {
    record.packs[pack.name] = pack.size_bytes;
    if (pack_owner(pack.name) == record.id) record.written_bytes += pack.size_bytes;
  }
  record.job_size = manifest.header.job_size;
  if (record.is_share()) record.job_ranks.push_back(manifest.header.job_rank);
  record.validated = record.validated && manifest.validated;
  record.healthy = record.healthy && manifest.healthy;
}

}  // namespace

Record record_of_part(const Manifest& manifest, std::string_view bytes) {
  const auto [cause, protect] = manifest.terms;
  Record record{.id = manifest.header.id,
                .nonce = manifest.header.nonce,
                .time = manifest.header.time,
                .reason = std::string(reason_of(cause)),
                .detail = std::string(detail_of(cause)),
                .metrics = manifest.description.metrics,
                .metadata = from_json(manifest.description.metadata),
                .raw_bytes = manifest.description.raw_bytes(),
                .validated = true,
                .temporary = !is_regular(cause),
                .protect = protect};
  add_files(record, manifest, bytes);
  return record;
}

void RecordBuilder::add(const Manifest& manifest, std::string_view bytes) {
  if (manifest.header.rank == 0) {
    record_ = record_of_part(manifest, bytes);
    record_.raw_bytes = 0;
  } else {
    add_files(record_, manifest, bytes);
  }
  // Replicas count once.
  const auto digests = array_digests(manifest);
  for (std::size_t i = 0; i < digests.size(); ++i) {
    const Array& array = manifest.description.arrays[i];
    if (arrays_.insert(hash_of(cat(array.name, to_hex(digests[i])))).second)
      record_.raw_bytes += array.size_bytes();
  }
  add_chunks(manifest);
}

void RecordBuilder::add_chunks(const Manifest& manifest) {
  std::vector<std::uint32_t> numbers;
  for (const Pack& pack : manifest.packs) {
    const auto [known, added] = pack_numbers_.try_emplace(pack.name, shared_.packs.size());
    numbers.push_back(known->second);
    if (!added) continue;
    shared_.packs.push_back(pack);
    shared_.live_bytes.push_back(0);
    live_offsets_.emplace_back();
  }
  for (Chunk chunk : manifest.chunks) {
    if (chunk.is_borrowed()) {
      borrowed_.insert(chunk.piece.hash);
      continue;
    }
    for_each_piece(chunk, [&](Piece& piece) {
      piece.pack = numbers[piece.pack];
      if (live_offsets_[piece.pack].insert(piece.offset).second)
        shared_.live_bytes[piece.pack] += piece.size_bytes;
    });
    if (lent_.erase(chunk.piece.hash) > 0) shared_.chunks.push_back(chunk);
  }
}

std::pair<Record, std::string> RecordBuilder::finish() {
  // The file must come out the same for whoever commits, with or without the assignment.
  std::erase_if(shared_.chunks,
                [this](const Chunk& chunk) { return borrowed_.erase(chunk.piece.hash) == 0; });
  if (!borrowed_.empty()) fail(ErrorCode::corrupt, "a rank has borrowed a chunk that no other has stored");
  std::string shared = shared_.serialize();
  record_.shared = to_hex(hash_of(shared));
  record_.written_bytes += shared.size();
  return {std::move(record_), std::move(shared)};
}

}  // namespace ckptd
