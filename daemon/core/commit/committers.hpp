#pragma once

#include <memory>
#include <set>
#include <vector>

#include "daemon/core/commit/committer.hpp"

namespace ckptd {

// What the rank that makes this request does for its job.
Duties duties_of(const Config& config, const protocol::Open& request);

// One committer of each kind, for one ring. A ring can need several at once, since it may still owe a
// snapshot of an earlier job of another size. Except for `choose`, each method stands for that of all.
class Committers {
 public:
  explicit Committers(const CommitterContext& context);

  [[nodiscard]] Committer& choose(const SnapshotHeader& header) const;

  void forget(std::uint64_t sequence);
  void advance(bool exiting);
  [[nodiscard]] bool is_working() const;
  [[nodiscard]] bool is_left_to_others(std::uint64_t sequence) const;
  [[nodiscard]] bool is_stalled(std::uint64_t sequence) const;
  [[nodiscard]] std::set<std::uint32_t> awaited_attempts() const;
  [[nodiscard]] std::uint64_t others_progress() const;

 private:
  const RunTarget& target_;
  std::vector<std::unique_ptr<Committer>> all_;  // in the order of the list of kinds
};

}  // namespace ckptd
