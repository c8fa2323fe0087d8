#pragma once

// Moves the chunks that some manifests name into new packs of another run, and leaves the rest behind.

#include <functional>
#include <map>
#include <memory>
#include <unordered_map>

#include "store/chunks/chunk_reader.hpp"
#include "store/chunks/pack_writer.hpp"

namespace ckptd {

// A run's packs. On a local file system, one that is held open can still be read after its removal.
class HeldPacks {
 public:
  explicit HeldPacks(std::shared_ptr<Disk> disk) : disk_(std::move(disk)) {}

  [[nodiscard]] Disk& disk() const { return *disk_; }
  // False when it is held already, or missing.
  bool hold(const std::string& name);
  // Null when it is missing.
  [[nodiscard]] std::shared_ptr<File> open(const std::string& name) const;

 private:
  std::shared_ptr<Disk> disk_;
  std::map<std::string, std::shared_ptr<File>> held_;
};

// Stores equal chunks once, across ranks and checkpoints. A piece keeps its encoding, except that a
// difference is stored whole unless enough of them share its base.
class ChunkCopier {
 public:
  // `on_progress` gets the decoded size of each chunk that is done, and may throw to cancel.
  ChunkCopier(Disk& to, std::function<void(std::uint64_t)> on_progress)
      : to_(to), on_progress_(std::move(on_progress)) {}

  // Comes before any `copy`, for each manifest that is to be copied.
  void expect(const Manifest& manifest);
  // Checks, writes and syncs the chunks that are not there yet, and points the manifest to their new places.
  // Throws DamagedPack.
  void copy(const HeldPacks& from, Manifest& manifest);

  // What has been copied so far. `roll_back` removes what came after it.
  [[nodiscard]] std::size_t mark() const { return packs_.size(); }
  void roll_back(std::size_t mark);

 private:
  struct Stored {
    std::size_t first_pack = 0;  // of its part, in `packs_`. The piece's pack counts from there
    Piece piece;
    const Stored* base = nullptr;
  };
  class Part;

  [[nodiscard]] const Stored* find(const Hash& hash) const;
  void relocate(Manifest& manifest) const;

  Disk& to_;
  std::function<void(std::uint64_t)> on_progress_;
  std::vector<Pack> packs_;
  std::unordered_map<Hash, Stored, HashBits> whole_;
  std::unordered_map<Hash, Stored, HashBits> differences_;
  HashSet expected_differences_;
  // For each base, the bytes that its differences save, less its own.
  std::unordered_map<Hash, std::int64_t, HashBits> gains_;
};

}  // namespace ckptd
