#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "libclient/session/ring_view.hpp"

namespace ckptd {

// The trainer's use of its ring's pool. It keeps no account of its own: a byte is in use exactly while the
// table of a ready slot covers it, so a death at any point leaks nothing.
class Pool {
 public:
  struct Outcome {
    std::uint64_t missing_bytes = 0;  // if any are, the table is as it was
    std::uint64_t used_bytes = 0;     // by all snapshots, with this one
  };
  // Gives a place to each chunk that has none. The caller has a slot in the `writing` phase, took `ring`
  // after that, and has no other capture under way.
  Outcome allocate(const RingView& ring, ChunkTable& table);

  // Whether a new snapshot may share a chunk that lies there. It copies those in segments that are to go.
  [[nodiscard]] bool may_share(const Block& block) const;
  // Picks the segments that the grant does not need, and retires those that no snapshot is in any more. For
  // between two captures. Returns whether it retired any.
  bool give_back(const RingView& ring);

 private:
  struct Extent {
    std::uint64_t segment;
    std::uint64_t begin;
    std::uint64_t end;
  };
  struct Gap {
    std::size_t segment;  // an index into the ring's
    std::uint64_t begin;
    std::uint64_t end;

    // The offset of room for such a chunk, if there is any.
    std::optional<std::uint64_t> take(std::uint64_t size_bytes);
  };

  static std::vector<Extent> extents_of(const ChunkTable& table);
  static void merge(std::vector<Extent>& extents);
  std::vector<Extent> extents_in_use(const RingView& ring);
  [[nodiscard]] std::vector<Gap> gaps_between(const std::vector<Extent>& used,
                                              const Segments& segments) const;
  void pick_leaving(const RingView& ring);

  std::map<std::uint64_t, std::vector<Extent>> extents_;  // of the ready snapshots, by sequence number
  std::set<std::uint64_t> leaving_;
  std::uint64_t picked_for_bytes_ = 0;
};

}  // namespace ckptd
