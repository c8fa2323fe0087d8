#include "common/policy/troubles.hpp"

#include <algorithm>
#include <array>

#include "common/policy/triggers.hpp"

namespace ckptd {

void Troubles::add(const Trouble& trouble) {
  if (list.size() >= kMost) {
    // A run with noisy gradients has many that passed by themselves, and they matter least.
    const auto passed = std::ranges::find_if(list, [](const Trouble& old) { return !old.rolled_back_to; });
    list.erase(passed != list.end() ? passed : list.begin());
  }
  list.push_back(trouble);
}

void Troubles::end_before(std::uint32_t attempt) {
  std::erase_if(list, [attempt](const Trouble& trouble) {
    return trouble.rolled_back_to.value_or(trouble.from).attempt >= attempt;
  });
  for (Trouble& trouble : list) trouble.until = std::min(trouble.until, {attempt});
}

Standing Troubles::standing_of(const CheckpointId& id) const {
  Standing worst = Standing::sound;
  for (const Trouble& trouble : list) {
    if (id >= trouble.until) continue;
    if (trouble.rolled_back_to && id > *trouble.rolled_back_to) return Standing::abandoned;
    // What is not finite shows in the states themselves, which are then unhealthy.
    if (id >= trouble.from && trouble.cause != Cause::loss_not_finite)
      worst = std::max(worst, id.step <= trouble.step ? Standing::blamed : Standing::troubled);
  }
  return worst;
}

void Troubles::demote(std::vector<CheckpointId>& ids, Standing from) const {
  if (list.empty()) return;
  std::array<std::vector<CheckpointId>, static_cast<std::size_t>(Standing::abandoned) + 1> classes;
  for (const CheckpointId& id : ids) {
    const Standing standing = standing_of(id);
    classes.at(standing >= from ? static_cast<std::size_t>(standing) : 0).push_back(id);
  }
  ids.clear();
  for (const auto& members : classes) ids.insert(ids.end(), members.begin(), members.end());
}

void Troubles::validate() const {
  const auto is_possible = [](const Trouble& trouble) {
    return threatens_weights(trouble.cause) && trouble.step >= 0 && trouble.from.step >= 0 &&
           trouble.until.step >= 0 && trouble.rolled_back_to.value_or(trouble.from).step >= 0;
  };
  if (list.size() > kMost || !std::ranges::all_of(list, is_possible))
    fail(ErrorCode::corrupt, "its list of troubles is not well formed");
}

}  // namespace ckptd
