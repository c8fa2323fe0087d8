#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "store/format/history.hpp"

namespace ckptd {

// What retention needs to know of each checkpoint, in one array. Retention runs at every commit, and a walk
// through 10,000 whole records would cost as much as the commit itself.
class Ledger {
 public:
  // The entry must stay where it is until it is erased. Adding it again takes note of its new marks.
  void add(const Entry& entry);
  void erase(const CheckpointId& id);
  void set_standings(const Troubles& troubles);
  [[nodiscard]] bool needs(const std::string& pack) const { return pack_users_.contains(pack); }

  // The checkpoints to remove, oldest first. `marks` has all pins, and may have marks set since `add`.
  // Never among them, whatever the quota: the newest, the newest healthy one, the newest that is also
  // sound, and the pinned.
  std::vector<CheckpointId> plan(const Retention& retention, const std::map<CheckpointId, Marks>& marks);

 private:
  // Why a checkpoint stays. A quota takes from the weakest claim first, and never from the strongest.
  enum class Claim : std::uint8_t { none, recent, chosen, absolute };
  struct Line {
    CheckpointId id;
    const Record* record;
    double metric;  // NaN when it cannot rank
    bool temporary;
    bool protect;
    bool healthy;
    Standing standing;
    Claim claim = Claim::none;
  };

  std::vector<Line>::iterator find(const CheckpointId& id);
  void claim_by_age(const Retention& retention);
  void claim_best(const Retention& retention);
  void apply_quota(std::uint64_t max_bytes);

  std::vector<Line> lines_;  // oldest first
  std::string metric_ = Ranking().metric;
  std::unordered_map<std::string, std::size_t> pack_users_;
  std::uint64_t pack_bytes_ = 0;
};

// What a ledger of these entries plans. A pure function.
std::vector<CheckpointId> plan_removals(const std::map<CheckpointId, Entry>& entries,
                                        const Retention& retention);

// The bytes of the packs that these checkpoints need.
std::uint64_t pack_bytes(const std::map<CheckpointId, Entry>& entries);

}  // namespace ckptd
