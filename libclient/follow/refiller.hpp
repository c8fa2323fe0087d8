#pragma once

#include <unordered_map>
#include <vector>

#include "libclient/restore/assembly.hpp"

namespace ckptd {

// Fills the same tensors with one state after another, and leaves out the chunks that they hold already.
//
// A chunk is left out if it has the hash of the one that was last put in its place, and that one is still
// there: the caller may have written to the tensor since. On the host, hashing the place shows that. Bringing
// it back from a GPU would cost as much as the copy, so there only its first bytes are compared.
class Refiller {
 public:
  // As Assembly::read, for parts whose manifests have their chunks' hashes. The first `in_place` fills are
  // the caller's tensors, and the rest are new. With `scans`, it returns for each part the arrays in which it
  // has copied a NaN or an infinity.
  std::vector<std::vector<std::uint32_t>> fill(const Assembly& assembly, const std::vector<Fill>& fills,
                                               std::size_t in_place, bool scans,
                                               const std::function<void()>& poll);

 private:
  struct Placed {
    Hash hash;
    Hash start;  // of its first bytes, for a GPU
  };
  // By the tensor's address plus the chunk's offset in it.
  using PlacedChunks = std::unordered_map<const std::byte*, Placed>;
  class PartFill;

  PlacedChunks placed_;
};

}  // namespace ckptd
