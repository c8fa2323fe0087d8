#pragma once

// Makes one state tree of the trees of several ranks.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "ckptd/value.hpp"
#include "common/ipc/chunk_table.hpp"
#include "store/chunks/chunk_reader.hpp"

namespace ckptd {

// One rank's part of a checkpoint. A snapshot in the ring has `in_memory` instead of its manifest's chunks.
struct Part {
  Manifest manifest;
  std::optional<ChunkTable> in_memory;        // none of them borrowed
  mutable std::vector<ChunkRef::Known> seen;  // by chunk: what reading it from memory has shown
  std::shared_ptr<Disk> disk;                 // that has its packs, unless that is the assembly's
  // If set, it takes the place of reading those.
  std::function<void(const ReadOptions&)> read;
  std::vector<Hash> digests;   // those of its arrays, if the manifest lacks its chunks
  std::uint32_t distance = 0;  // of equal replicas, the nearest is read

  [[nodiscard]] std::vector<Hash> array_digests() const {
    return manifest.chunks.empty() && read ? digests : ckptd::array_digests(manifest);
  }
};

// A tensor as a whole, and the arrays that hold its boxes.
struct Whole {
  struct Holder {
    std::uint32_t part;
    std::uint32_t array;
  };
  std::vector<Holder> holders;  // never empty; of exact replicas, only one
  bool inconsistent = false;    // the ranks disagree on its dtype or its full shape
};

// Whom the tree is for.
struct Viewer {
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;  // only in a job of the saved size does a rank have values of its own
  bool keeps_boxes = false;      // a sharded tensor shows as this rank's boxes, not as the whole
};

struct Merged {
  Value tree;  // each tensor's Placeholder (common/state/tree_codec.hpp) is an index into `wholes`
  std::vector<Whole> wholes;
  // The paths of what the viewer has no value of its own for.
  std::vector<std::string> withheld;     // marked per rank; the tree has a kSkipped node there
  std::vector<std::string> substituted;  // unmarked, but not alike on all ranks; the lowest rank's stands in
  std::unordered_set<std::string>
      foreign;  // keys that only other ranks have, in a dict that the viewer has too
};

// The parts come in the order of their ranks. Throws CorruptCheckpoint.
Merged merge_parts(std::span<const Part> parts, const Viewer& viewer);

}  // namespace ckptd
