#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "common/os/mutex.hpp"
#include "store/disk/transfers.hpp"
#include "store/format/manifest.hpp"

namespace ckptd {

// Chunks that will die at different times go to different packs, so that packs die whole.
enum class Lane : std::uint8_t {
  changing,  // will be replaced by the next checkpoint
  bases,     // later chunks will be coded as differences from it
  settled,   // has stopped changing
};
inline constexpr std::size_t kLanes = 3;

// The packs that one try at a checkpoint creates. Threads may share it. Unless kept, they are removed with
// it.
class NewPacks {
 public:
  struct Space {
    std::shared_ptr<File> file;
    std::uint32_t pack;
    std::uint64_t offset;
  };

  // `expected_bytes` guides preallocation; 0 turns that off.
  NewPacks(Disk& disk, const SnapshotHeader& header, std::uint64_t max_file_bytes,
           std::uint64_t expected_bytes);
  NewPacks(const NewPacks&) = delete;
  NewPacks& operator=(const NewPacks&) = delete;
  ~NewPacks();

  // Room for `size_bytes` at a block boundary.
  Space reserve(Lane lane, std::uint64_t size_bytes);
  // Says that a write into reserved room has ended.
  void written(std::uint32_t pack);
  // Syncs and closes every pack. All writes must have ended.
  std::vector<Pack> finish(const std::function<void()>& on_progress);
  void keep() { kept_ = true; }

 private:
  struct Open {
    Pack pack;
    std::shared_ptr<File> file;
    std::uint64_t allocated_bytes = 0;
    std::size_t writes = 0;
    bool full = false;
  };
  static void seal(Open& open);

  Disk& disk_;
  SnapshotHeader header_;
  std::uint64_t token_;
  std::uint64_t max_file_bytes_;
  Mutex mutex_;
  std::uint64_t expected_bytes_ CKPTD_GUARDED_BY(mutex_);
  std::uint64_t reserved_bytes_ CKPTD_GUARDED_BY(mutex_) = 0;
  std::vector<Open> packs_ CKPTD_GUARDED_BY(mutex_);
  std::size_t open_files_ CKPTD_GUARDED_BY(mutex_) = 0;
  std::array<std::optional<std::uint32_t>, kLanes> current_ CKPTD_GUARDED_BY(mutex_);
  bool kept_ = false;
};

// One thread's way into the packs. Aligned raw chunks go straight from the ring; all else is gathered in
// buffers.
class PackWriter {
 public:
  static constexpr unsigned kDepth = 8;

  // `pace(bytes)` runs before each write and may hold it back.
  PackWriter(Disk& disk, NewPacks& packs, std::function<void(std::uint64_t)> pace);

  // Sets the piece's pack, offset and size, by the end of `finish` at the latest.
  // With `stable`, the bytes stay as they are until then.
  void append(Lane lane, std::span<const std::byte> bytes, bool stable, Piece& piece);
  void finish();

  // Whether the disk has enough queued to stay busy while this thread does something else.
  bool disk_is_behind();
  Transfers& transfers() { return transfers_; }

 private:
  struct Gathered {
    std::span<std::byte> buffer;
    std::size_t used = 0;
    std::vector<Piece*> pieces;
  };
  void flush(Lane lane);
  NewPacks::Space write(Lane lane, std::span<const std::byte> bytes, std::size_t used,
                        std::span<std::byte> buffer);

  NewPacks& packs_;
  std::function<void(std::uint64_t)> pace_;
  IoBuffer memory_;
  std::vector<std::span<std::byte>> free_buffers_;
  std::array<Gathered, kLanes> gathered_;
  Transfers transfers_;
};

}  // namespace ckptd
