#pragma once

#include <cstdint>
#include <functional>

#include "store/chunks/chunk_source.hpp"
#include "store/chunks/pack_writer.hpp"
#include "store/chunks/parent.hpp"

namespace ckptd {

enum class Compression : std::uint8_t { automatic, off, max };
enum class Validation : std::uint8_t { metadata, off, full };

struct WriteOptions {
  Compression compression = Compression::automatic;
  bool differential = true;
  Validation validate = Validation::metadata;
  std::uint64_t max_file_bytes = kGiB;
  unsigned threads = 0;  // 0: by the number of cores
  bool preallocate = true;
};

// How the daemon shares out the disk, and learns that a write is alive. All threads of a write call it.
class Pacer {
 public:
  virtual ~Pacer() = default;
  virtual void before_write(std::uint64_t /*size_bytes*/) {}  // may hold the write back
  // Whether the next write would be held back, which leaves time for coding.
  virtual bool would_wait() { return false; }
  virtual void on_progress() {}
};

// Hashes, codes and writes a snapshot's chunks, syncs their packs, and returns the manifest that names them.
// It leaves the `borrowed` chunks to other ranks. `parent` may be null. Throws DamagedPack when one of its
// chunks turns out to be unreadable.
Manifest write_chunks(Disk& disk, const ChunkSource& source, const Parent* parent, const HashSet& borrowed,
                      NewPacks& packs, const WriteOptions& options, Pacer& pacer);

}  // namespace ckptd
