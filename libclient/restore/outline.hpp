#pragma once

// For a restore on another layout, each rank must know which parts have which boxes. Only rank 0 reads all
// the manifests for that. It tells the others what they say apart from their chunks, and each rank then reads
// just the manifests of the parts that it takes bytes from.

#include "libclient/ranks/group.hpp"
#include "libclient/restore/merge.hpp"

namespace ckptd {

class Outline {
 public:
  // Empty if that rank's part cannot be found. Throws CorruptCheckpoint.
  using ReadManifest = std::function<std::optional<Manifest>(std::uint32_t rank)>;
  using ReadPart = std::function<void(std::uint32_t rank, const ReadOptions& options)>;

  // All ranks call it together.
  static Outline share(const Group& group, std::uint32_t world_size, const ReadManifest& read);

  [[nodiscard]] bool is_found() const { return !items_.empty() || !fault_.empty(); }
  // Empty if some part was not found. Throws what reading the manifests threw. For one call.
  std::vector<Part> take_parts(const ReadPart& read);

 private:
  struct Item {
    Manifest manifest;
    std::vector<Hash> digests;
    CKPTD_FIELDS(manifest, digests)
  };
  std::vector<Item> items_;
  std::string fault_;
};

}  // namespace ckptd
