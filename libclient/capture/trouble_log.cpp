#include "libclient/capture/trouble_log.hpp"

#include <algorithm>

namespace ckptd {
namespace {

std::int64_t steps_after(std::int64_t step, std::int64_t count) {
  return step + std::min(count, INT64_MAX - step);
}

}  // namespace

bool TroubleLog::add(const AlarmNews& news, std::uint32_t attempt,
                     const std::optional<CheckpointId>& parent) {
  std::vector<Trouble>& list = troubles_.list;
  const bool is_ours = !list.empty() && list.back().until.attempt == attempt && !list.back().rolled_back_to;
  is_open_ = is_open_ && is_ours;
  bool has_changed = false;
  if (news.trouble != Cause::none) {
    const std::int64_t step = std::max<std::int64_t>(news.first_troubled_step, 0);
    const bool goes_on = is_ours && step - list.back().step < kLongestTrouble &&
                         (is_open_ || step - last_troubled_step_ <= kTroubleGap);
    // A loss that stays NaN is one trouble, however long it lasts.
    if (!goes_on && !(is_open_ && news.alarms.none())) {
      const std::int64_t before = std::max<std::int64_t>(step - 1, 0);
      const bool began_earlier = parent && before == parent->step;
      troubles_.add({news.trouble, step, began_earlier ? *parent : CheckpointId{attempt, before}});
      has_changed = true;
    }
    is_open_ = true;
    last_troubled_step_ = news.last_troubled_step;
  }
  if (!is_open_) return false;
  is_open_ = news.is_troubled;
  Trouble& last = list.back();
  const std::int64_t latest = steps_after(last.step, kLongestTrouble);
  const CheckpointId until{attempt,
                           is_open_ ? latest : std::min(latest, steps_after(last_troubled_step_, 1))};
  return std::exchange(last.until, until) != until || has_changed;
}

std::optional<Trouble> TroubleLog::last_before(const CheckpointId& here, const Lineage& lineage) const {
  if (troubles_.list.empty()) return std::nullopt;
  const Trouble& last = troubles_.list.back();
  if (last.rolled_back_to) return here == *last.rolled_back_to ? std::optional(last) : std::nullopt;
  const bool is_recent = here.step - last.until.step < kLongestTrouble;
  // It may have shown at a step that was not saved.
  const bool is_behind =
      lineage.holds(last.from) || (last.until.attempt >= here.attempt && last_troubled_step_ >= 0);
  return is_recent && is_behind ? std::optional(last) : std::nullopt;
}

std::int64_t TroubleLog::highest_target(const Trouble& trouble, const Lineage& lineage) const {
  std::int64_t highest = trouble.step - 2;
  for (const Trouble& earlier : troubles_.list) {
    if (earlier.rolled_back_to && earlier.step >= trouble.step && lineage.holds(*earlier.rolled_back_to))
      highest = std::min(highest, earlier.rolled_back_to->step - 1);
  }
  return highest;
}

std::size_t TroubleLog::fruitless_rollbacks(const Trouble& trouble) const {
  std::size_t count = 0;
  const Trouble* next = &trouble;
  for (auto earlier = std::next(troubles_.list.rbegin()); earlier != troubles_.list.rend(); ++earlier) {
    const bool is_near = earlier->step >= next->step - kTroubleGap;
    if (!earlier->rolled_back_to || (!is_near && earlier->rolled_back_to != next->rolled_back_to)) break;
    ++count;
    next = &*earlier;
  }
  return count;
}

void TroubleLog::on_rolled_back(const CheckpointId& target, std::uint32_t next_attempt) {
  Trouble& last = troubles_.list.back();
  last.rolled_back_to = target;
  last.until = {next_attempt};
  is_open_ = false;
}

}  // namespace ckptd
