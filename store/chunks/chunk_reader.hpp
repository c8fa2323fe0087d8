#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ckptd/error.hpp"
#include "common/os/mutex.hpp"
#include "store/chunks/codec.hpp"
#include "store/disk/disk.hpp"
#include "store/format/manifest.hpp"

namespace ckptd {

class DamagedPack : public CorruptCheckpoint {
 public:
  DamagedPack(std::string pack, const std::string& message)
      : CorruptCheckpoint(message), pack_(std::move(pack)) {}
  [[nodiscard]] const std::string& pack() const { return pack_; }

 private:
  std::string pack_;
};

// Opens a manifest's packs on demand, and keeps a bounded number open. Threads may share it.
class PackFiles {
 public:
  PackFiles(Disk& disk, const std::vector<Pack>& packs) : disk_(disk), packs_(packs) {}
  std::shared_ptr<File> get(std::uint32_t pack);  // null when it is missing
  [[noreturn]] void damaged(const Piece& piece, std::string_view how) const;

 private:
  Disk& disk_;
  const std::vector<Pack>& packs_;
  Mutex mutex_;
  std::map<std::uint32_t, std::shared_ptr<File>> open_ CKPTD_GUARDED_BY(mutex_);
};

// One aligned read that covers some neighbouring pieces of a pack.
struct Extent {
  static constexpr std::size_t kMaxBytes = kChunkBytes + 2 * kBlockBytes;

  explicit Extent(const Piece& first);
  // Grows to cover `piece` too, if that lies close behind.
  bool absorb(const Piece& piece);
  // Calls `done` once `data` and `result` are set, perhaps at once.
  void read(PackFiles& files, Transfers& transfers, std::span<std::byte> buffer,
            const std::function<void()>& done);

  std::uint32_t pack;
  std::uint64_t begin;
  std::uint64_t end;
  const std::byte* data = nullptr;
  std::int64_t result = 0;
};

// A piece's decoded and checked bytes, in the extent or in `scratch`, which has the chunk's size.
// Throws DamagedPack.
std::span<const std::byte> open_piece(PackFiles& files, Codec& codec, const Extent& extent,
                                      const Piece& piece, const std::byte* base,
                                      std::span<std::byte> scratch);

// Fetches single chunks for one thread, through a queue that it may share with other work.
class ChunkFetcher {
 public:
  ChunkFetcher(PackFiles& files, Transfers& transfers, Codec& codec, std::span<std::byte> buffer)
      : files_(files), transfers_(transfers), codec_(codec), buffer_(buffer) {}
  static constexpr std::size_t kBufferBytes = Extent::kMaxBytes + kChunkBytes;

  // Valid until the next call. Throws DamagedPack.
  std::span<const std::byte> fetch(const Piece& piece, std::size_t size_bytes,
                                   const std::byte* base = nullptr);

 private:
  PackFiles& files_;
  Transfers& transfers_;
  Codec& codec_;
  std::span<std::byte> buffer_;
};

struct ReadOptions {
  unsigned threads = 0;                                              // 0: by the number of cores
  std::function<bool(std::size_t chunk, const ChunkPlace&)> wanted;  // empty: all
  // Gets each chunk's checked bytes, on any of the threads.
  std::function<void(const ChunkPlace&, std::span<const std::byte>)> deliver;
  // When set, it hears of each damaged chunk, on any of the threads, and the read goes on. Otherwise the read
  // throws.
  std::function<void(std::size_t chunk, const ChunkPlace&, const DamagedPack&)> on_damage;
  std::function<void()> poll;  // runs often on the calling thread, and may throw to cancel
};

// Reads, checks and decodes chunks in parallel, in the order in which they lie on disk.
void read_chunks(Disk& disk, const Manifest& manifest, const ReadOptions& options);

}  // namespace ckptd
