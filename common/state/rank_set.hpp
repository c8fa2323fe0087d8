#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/os/wire.hpp"

namespace ckptd {

// Some of a job's ranks. It keeps ranges, so the ranks of many nodes take little room.
class RankSet {
 public:
  RankSet() = default;
  explicit RankSet(std::span<const std::uint32_t> ranks);
  static RankSet all(std::uint32_t world_size);

  void add(std::uint32_t rank) { add(RankSet({&rank, 1})); }
  void add(const RankSet& others);

  [[nodiscard]] bool empty() const { return ranges_.empty(); }
  [[nodiscard]] bool contains(std::uint32_t rank) const;
  // Of a set that is not empty.
  [[nodiscard]] std::uint32_t first() const { return ranges_.at(0).begin; }
  // The ranks of such a job that are not in it.
  [[nodiscard]] RankSet missing(std::uint32_t world_size) const;
  [[nodiscard]] bool covers(std::uint32_t world_size) const { return missing(world_size).empty(); }
  [[nodiscard]] std::vector<std::uint32_t> list() const;
  // "0-3,8"
  [[nodiscard]] std::string text() const;
  // "rank 8" or "ranks 0-3,8"
  [[nodiscard]] std::string describe() const;

  bool operator==(const RankSet&) const = default;

 private:
  struct Range {
    std::uint32_t begin = 0;
    std::uint32_t end = 0;
    CKPTD_FIELDS(begin, end)
    auto operator<=>(const Range&) const = default;
  };
  void join_ranges();

  std::vector<Range> ranges_;  // in order, and none touches the next

 public:
  CKPTD_FIELDS(ranges_)
};

}  // namespace ckptd
