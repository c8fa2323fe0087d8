#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <unordered_map>
#include "common/os/limits.hpp"
#include "common/state/description.hpp"
#include "store/format/hash.hpp"

namespace ckptd {

// A borrowed chunk is stored by another rank, and has nothing but its hash.
enum class Encoding : std::uint8_t { raw = 0, planes = 1, difference = 2, borrowed = 3 };

// A run of bytes in a pack.
struct Piece {
  std::uint32_t pack = 0;  // an index into the manifest's packs
  std::uint64_t offset = 0;
  std::uint32_t size_bytes = 0;
  Encoding encoding = Encoding::raw;
  Hash hash{};  // of the chunk's bytes once they are decoded
  CKPTD_FIELDS(pack, offset, size_bytes, encoding, hash)
};

struct Base {
  Piece piece;  // never a difference
  // How many differences this chunk has had against the base, and their total size.
  std::uint32_t differences = 0;
  std::uint64_t difference_bytes = 0;
  CKPTD_FIELDS(piece, differences, difference_bytes)
};

struct Chunk {
  Piece piece;
  std::optional<Base> base;  // exactly when the piece is a difference
  CKPTD_FIELDS(piece, base)

  [[nodiscard]] bool is_borrowed() const { return piece.encoding == Encoding::borrowed; }
};

struct Pack {
  std::string name;
  std::uint64_t size_bytes = 0;
  std::uint64_t payload_bytes = 0;  // without the padding
  CKPTD_FIELDS(name, size_bytes, payload_bytes)
};

// One rank's part of a checkpoint.
struct Manifest {
  SnapshotHeader header;
  Description description;
  std::vector<Pack> packs;
  std::vector<Chunk> chunks;
  std::vector<std::uint32_t> nonfinite_arrays;  // those that hold a NaN or an infinity
  Terms terms;
  bool validated = false;
  bool healthy = true;
  CKPTD_FIELDS(header, description, packs, chunks, nonfinite_arrays, terms, validated, healthy)
  // Not stored. With several ranks, how much of each pack they all need together.
  std::vector<std::uint64_t> live_bytes;

  // Throws TooLarge.
  [[nodiscard]] std::string serialize() const;
  // Throws CorruptCheckpoint, naming `label`, unless every index and size in it can be trusted.
  static Manifest parse(std::string_view bytes, std::string_view label);
};

// For each array, a hash of its type, its box and its bytes.
std::vector<Hash> array_digests(const Manifest& manifest);

// shared.manifest: where the chunks lie that the ranks have borrowed, so that none needs another's manifest.
struct SharedChunks {
  std::vector<Pack> packs;  // all of the checkpoint's
  std::vector<std::uint64_t> live_bytes;
  std::vector<Chunk> chunks;
  CKPTD_FIELDS(packs, live_bytes, chunks)

  // Throws TooLarge.
  [[nodiscard]] std::string serialize() const;
  // Throws CorruptCheckpoint, naming `label`.
  static SharedChunks parse(std::string_view bytes, std::string_view label);
};

// Puts the shared chunks in the place of a manifest's borrowed ones.
class Lending {
 public:
  explicit Lending(SharedChunks shared);
  // Throws CorruptCheckpoint, naming `label`.
  void resolve(Manifest& manifest, std::string_view label) const;

 private:
  SharedChunks shared_;
  std::unordered_map<Hash, std::size_t, HashBits> chunk_numbers_;
  std::unordered_map<std::string, std::size_t> pack_numbers_;
};

// Calls `visit(piece)` on a chunk's one or two pieces.
template <class ChunkType, class Visit>
void for_each_piece(ChunkType& chunk, Visit visit) {
  visit(chunk.piece);
  if (chunk.base) visit(chunk.base->piece);
}

}  // namespace ckptd
