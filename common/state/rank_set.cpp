#include "common/state/rank_set.hpp"

#include <algorithm>

namespace ckptd {

RankSet::RankSet(std::span<const std::uint32_t> ranks) {
  for (const std::uint32_t rank : ranks) ranges_.push_back({rank, rank + 1});
  join_ranges();
}

RankSet RankSet::all(std::uint32_t world_size) { return RankSet().missing(world_size); }

void RankSet::add(const RankSet& others) {
  ranges_.insert(ranges_.end(), others.ranges_.begin(), others.ranges_.end());
  join_ranges();
}

void RankSet::join_ranges() {
  std::sort(ranges_.begin(), ranges_.end());
  std::vector<Range> joined;
  for (const Range& range : ranges_) {
    if (joined.empty() || joined.back().end < range.begin) joined.push_back(range);
    joined.back().end = std::max(joined.back().end, range.end);
  }
  ranges_ = std::move(joined);
}

bool RankSet::contains(std::uint32_t rank) const {
  const auto range = std::ranges::upper_bound(ranges_, rank, {}, &Range::end);
  return range != ranges_.end() && range->begin <= rank;
}

RankSet RankSet::missing(std::uint32_t world_size) const {
  RankSet rest;
  std::uint32_t next = 0;
  for (const auto& [begin, end] : ranges_) {
    if (next < std::min(begin, world_size)) rest.ranges_.push_back({next, std::min(begin, world_size)});
    next = end;
  }
  if (next < world_size) rest.ranges_.push_back({next, world_size});
  return rest;
}

std::vector<std::uint32_t> RankSet::list() const {
  std::vector<std::uint32_t> ranks;
  for (const auto& [begin, end] : ranges_) {
    for (std::uint32_t rank = begin; rank < end; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

std::string RankSet::text() const {
  std::vector<std::string> items;
  items.reserve(ranges_.size());
  for (const auto& [begin, end] : ranges_)
    items.push_back(end == begin + 1 ? cat(begin) : cat(begin, '-', end - 1));
  return shortened(join(items, ","), 200);
}

std::string RankSet::describe() const {
  const bool is_one = ranges_.size() == 1 && ranges_[0].end == ranges_[0].begin + 1;
  return cat(is_one ? "rank " : "ranks ", text());
}

}  // namespace ckptd
