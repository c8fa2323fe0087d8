#include "store/format/manifest.hpp"

#include <algorithm>

#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr std::string_view kMagic = "ckptdman";
constexpr std::string_view kSharedMagic = "ckptdshr";

void require(bool condition, const char* fault) {
  if (!condition) fail(ErrorCode::corrupt, fault);
}

void validate_shared(const SharedChunks& shared) {
  require(shared.live_bytes.size() == shared.packs.size(), "its packs do not add up");
  for (const Chunk& chunk : shared.chunks) {
    for_each_piece(chunk, [&](const Piece& piece) {
      require(piece.encoding <= Encoding::difference && piece.pack < shared.packs.size(),
              "a chunk in it is malformed");
    });
  }
}

void validate(const Manifest& manifest) {
  manifest.description.validate(manifest.header.data_bytes);
  std::uint64_t chunks = 0;
  for (const Array& array : manifest.description.arrays)
    chunks += round_up(array.size_bytes(), kChunkBytes) / kChunkBytes;
  require(chunks == manifest.chunks.size(), "its chunks do not add up to its tensors");
  for (const Pack& pack : manifest.packs) {
    require(pack_owner(pack.name) && pack.size_bytes <= 2 * limits::kStateBytes,
            "it names an impossible pack");
  }
  for (const std::uint32_t array : manifest.nonfinite_arrays) {
    require(array < manifest.description.arrays.size(), "it flags a tensor that it does not list");
  }
  const auto places = chunk_places(manifest.description.arrays);
  for (std::size_t i = 0; i < places.size(); ++i) {
    const Chunk& chunk = manifest.chunks[i];
    if (chunk.is_borrowed() && !chunk.base && manifest.header.world_size > 1) continue;
    require(chunk.base.has_value() == (chunk.piece.encoding == Encoding::difference) &&
                (!chunk.base || chunk.base->piece.encoding != Encoding::difference),
            "a difference in it has no self-contained base");
    for_each_piece(chunk, [&](const Piece& piece) {
      require(piece.encoding <= Encoding::difference && piece.pack < manifest.packs.size(),
              "a chunk in it is malformed");
      const std::uint64_t pack_bytes = manifest.packs[piece.pack].size_bytes;
      require(piece.offset <= pack_bytes && piece.size_bytes <= pack_bytes - piece.offset,
              "a chunk lies outside its pack");
      require(piece.encoding == Encoding::raw
                  ? piece.size_bytes == places[i].size_bytes
                  : piece.size_bytes > 0 && piece.size_bytes < places[i].size_bytes,
              "a chunk in it has the wrong size");
    });
  }
}

}  // namespace

std::string Manifest::serialize() const {
  Encoder encoder;
  encoder(*this);
  if (header.is_of_share()) encoder(header.job_rank, header.job_size);
  return within_limit(seal_bytes(kMagic, encoder.take()), limits::kManifestBytes,
                      cat("the manifest of rank ", header.rank), "Spread the state over more ranks");
}

Manifest Manifest::parse(std::string_view bytes, std::string_view label) {
  Manifest manifest;
  unseal_bytes(kMagic, bytes, label, [&manifest](Decoder& decoder) {
    decoder(manifest);
    if (!decoder.is_at_end()) {
      decoder(manifest.header.job_rank, manifest.header.job_size);
      require(manifest.header.is_of_share() && manifest.header.has_possible_ranks(),
              "its rank is impossible");
    }
    validate(manifest);
  });
  return manifest;
}

std::vector<Hash> array_digests(const Manifest& manifest) {
  std::vector<Hash> digests;
  auto chunk = manifest.chunks.begin();
  for (const Array& array : manifest.description.arrays) {
    Encoder encoder;
    encoder(array.dtype, array.shape, array.order, array.full_shape, array.offset);
    for (std::uint64_t at = 0, size = array.size_bytes(); at < size; at += kChunkBytes)
      encoder(chunk++->piece.hash);
    digests.push_back(hash_of(encoder.take()));
  }
  return digests;
}

std::string SharedChunks::serialize() const {
  return within_limit(seal(kSharedMagic, *this), limits::kManifestBytes,
                      "the index of the chunks that its ranks share", "Save fewer, larger tensors");
}

SharedChunks SharedChunks::parse(std::string_view bytes, std::string_view label) {
  return unseal(kSharedMagic, bytes, label, validate_shared);
}

Lending::Lending(SharedChunks shared) : shared_(std::move(shared)) {
  for (std::size_t i = 0; i < shared_.chunks.size(); ++i)
    chunk_numbers_.emplace(shared_.chunks[i].piece.hash, i);
  for (std::size_t i = 0; i < shared_.packs.size(); ++i) pack_numbers_.emplace(shared_.packs[i].name, i);
}

void Lending::resolve(Manifest& manifest, std::string_view label) const {
  try {
    std::unordered_map<std::size_t, std::uint32_t> own_numbers;
    for (const Pack& pack : manifest.packs) {
      const auto listed = pack_numbers_.find(pack.name);
      require(listed != pack_numbers_.end(), "it names a pack that the checkpoint lacks");
      own_numbers.emplace(listed->second, manifest.live_bytes.size());
      manifest.live_bytes.push_back(shared_.live_bytes[listed->second]);
    }
    for (Chunk& chunk : manifest.chunks) {
      if (!chunk.is_borrowed()) continue;
      const auto lent = chunk_numbers_.find(chunk.piece.hash);
      require(lent != chunk_numbers_.end(), "it borrows a chunk that no rank stores");
      chunk = shared_.chunks[lent->second];
      for_each_piece(chunk, [&](Piece& piece) {
        const auto [number, added] = own_numbers.try_emplace(piece.pack, manifest.packs.size());
        if (added) {
          manifest.packs.push_back(shared_.packs[piece.pack]);
          manifest.live_bytes.push_back(shared_.live_bytes[piece.pack]);
        }
        piece.pack = number->second;
      });
    }
    validate(manifest);
  } catch (const CorruptCheckpoint& error) {
    fail(ErrorCode::corrupt, label, " is malformed: ", error.what());
  }
}

}  // namespace ckptd
