#pragma once

// One rank's part of a step, wherever it lies.

#include <set>
#include <unordered_map>

#include "ckptd/checkpointer.hpp"
#include "libclient/session/session.hpp"
#include "store/chunks/chunk_reader.hpp"

namespace ckptd {

// All that another rank must know of a part, short of its bytes.
struct Contents {
  struct Item {
    Hash hash{};
    bool has_nonfinite = false;
    std::optional<std::uint32_t> lender;  // the rank of the same node that has its bytes, as in ChunkRef
    CKPTD_FIELDS(hash, has_nonfinite, lender)
  };
  SnapshotHeader header;
  Description description;
  std::vector<Item> chunks;
  std::vector<std::uint32_t> nonfinite_arrays;
  bool healthy = true;
  CKPTD_FIELDS(header, header.job_rank, header.job_size, description, chunks, nonfinite_arrays, healthy)

  // Throws CorruptCheckpoint.
  static Contents parse(std::string_view bytes);
  static Contents of(const Manifest& manifest);
  // Numbered as in the job. Its chunks have only their hashes.
  [[nodiscard]] Manifest manifest() const;
};

using ChunkNumbers = std::span<const std::size_t>;

// The bytes of those chunks, if they follow each other in memory. Otherwise it is empty.
std::span<std::byte> adjacent_bytes(const ChunkTable& table, ChunkNumbers chunks);

// Threads may share it.
class HeldPart {
 public:
  virtual ~HeldPart() = default;

  [[nodiscard]] const Contents& contents() const { return contents_; }
  [[nodiscard]] const std::vector<ChunkPlace>& places() const { return places_; }
  // Throws CorruptCheckpoint unless all that it has delivered has passed its checksum.
  virtual void read(const ReadOptions& options) const = 0;

  // These two are for a rank that passes the chunks on, and leaves the checking to their receiver. The first
  // gives memory that lives as long as this, or nothing if they have to be copied.
  [[nodiscard]] virtual std::span<const std::byte> lend(ChunkNumbers /*chunks*/) const { return {}; }
  virtual void copy(ChunkNumbers chunks, std::span<std::byte> to) const;

 protected:
  explicit HeldPart(Contents contents)
      : contents_(std::move(contents)), places_(chunk_places(contents_.description.arrays)) {}

 private:
  Contents contents_;
  std::vector<ChunkPlace> places_;
};

// A snapshot in some ring on this node. Its slot may be reused at any time, which the hashes then show.
class MemoryPart final : public HeldPart {
 public:
  struct Options {
    unsigned threads = 1;
    // If set, it gives the borrowed chunks their places.
    std::function<void(ChunkTable&)> resolve;
    Disk* disk = nullptr;  // if set, its health is judged
  };
  // Hashes the chunks that have no hash yet. Null if the slot no longer has it. Throws CorruptCheckpoint.
  static std::shared_ptr<MemoryPart> open(const SlotView& view, const Segments& pool, const Options& options);
  // Gives each chunk its facts.
  static void examine_all(Snapshot& snapshot, unsigned threads);

  MemoryPart(Contents contents, ChunkTable table, unsigned threads)
      : HeldPart(std::move(contents)), table_(std::move(table)), threads_(threads) {}

  [[nodiscard]] const ChunkTable& table() const { return table_; }
  void read(const ReadOptions& options) const override;
  [[nodiscard]] std::span<const std::byte> lend(ChunkNumbers chunks) const override {
    return adjacent_bytes(table_, chunks);
  }
  void copy(ChunkNumbers chunks, std::span<std::byte> to) const override;

 private:
  ChunkTable table_;
  unsigned threads_;
};

// A part of a checkpoint on this node's disk.
class DiskPart final : public HeldPart {
 public:
  // `before_read` gets the names of the packs that a read needs.
  using BeforeRead = std::function<void(const std::set<std::string>& packs)>;
  DiskPart(std::shared_ptr<Disk> disk, Manifest manifest, BeforeRead before_read = {})
      : HeldPart(Contents::of(manifest)),
        disk_(std::move(disk)),
        manifest_(std::move(manifest)),
        before_read_(std::move(before_read)) {}

  void read(const ReadOptions& options) const override;

 private:
  std::shared_ptr<Disk> disk_;
  Manifest manifest_;
  BeforeRead before_read_;
};

// Throws CorruptCheckpoint unless they are the bytes of that chunk. `where` completes "the copy".
void check_chunk(const Contents& contents, const ChunkPlace& place, std::span<const std::byte> bytes,
                 std::string_view where);

// A table's chunks by their hashes. Of equal ones, one that is not borrowed stands for all.
using ChunkIndex = std::unordered_map<Hash, std::size_t, HashBits>;
ChunkIndex index_by_hash(const ChunkTable& table);

}  // namespace ckptd
