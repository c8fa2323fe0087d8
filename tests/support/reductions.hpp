#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "ckptd/shards.hpp"

namespace ckptd::test {

// What MPI would do.
class Reductions {
 public:
  explicit Reductions(std::uint32_t size) : started_(size) {}

  AllReduceMax of(std::uint32_t rank) {
    return [this, rank](std::span<std::int64_t> values) {
      const std::lock_guard lock(mutex_);
      Round& round = rounds_[started_[rank]++];
      round.values.resize(values.size(), INT64_MIN);
      for (std::size_t i = 0; i < values.size(); ++i) round.values[i] = std::max(round.values[i], values[i]);
      ++round.arrived;
      return [this, &round, values] {
        const std::lock_guard again(mutex_);
        if (round.arrived == started_.size()) std::ranges::copy(round.values, values.begin());
        return round.arrived == started_.size();
      };
    };
  }

 private:
  struct Round {
    std::vector<std::int64_t> values;
    std::size_t arrived = 0;
  };
  std::mutex mutex_;
  std::vector<std::size_t> started_;
  std::map<std::size_t, Round> rounds_;
};

}  // namespace ckptd::test
