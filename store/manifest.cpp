#include "store/manifest.hpp"

#include <algorithm>

#include "store/files.hpp"

namespace ckptd {
namespace {

constexpr std::string_view kMagic = "ckptdman";

void require(bool condition, const char* fault) {
  if (!condition) fail(ErrorCode::corrupt, fault);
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

std::vector<ChunkPlace> chunk_places(const std::vector<Array>& arrays) {
  std::vector<ChunkPlace> places;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const std::uint64_t size = arrays[i].size_bytes();
    for (std::uint64_t offset = 0; offset < size; offset += kChunkBytes) {
      places.push_back({i, offset, std::min<std::size_t>(kChunkBytes, size - offset)});
    }
  }
  return places;
}

std::string Manifest::serialize() const {
  Encoder encoder;
  encoder(kFormatVersion, *this);
  return cat(kMagic, encoder.take());
}

Manifest Manifest::parse(std::string_view bytes, std::string_view label) {
  try {
    Decoder decoder(bytes);
    require(decoder.take(kMagic.size()) == kMagic, "it is not a manifest");
    check_format_version(decoder.read<std::uint32_t>(), label);
    auto manifest = decoder.read<Manifest>();
    decoder.expect_end();
    validate(manifest);
    return manifest;
  } catch (const CorruptCheckpoint& error) {
    fail(ErrorCode::corrupt, label, " is malformed: ", error.what());
  }
}

}  // namespace ckptd
