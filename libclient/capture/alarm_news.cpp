#include "libclient/capture/alarm_news.hpp"

#include <algorithm>

namespace ckptd {
namespace {

constexpr auto kFirstAlarmBit = static_cast<std::size_t>(Cause::loss_not_finite);
constexpr auto kNoTrouble = static_cast<std::int64_t>(kCauseCount);

}  // namespace

bool AlarmNews::has_threat() const {
  return threatens_weights(gravest_of(alarms)) || alarms[static_cast<std::size_t>(Cause::replicas_differ)];
}

void AlarmNews::add(const AlarmNews& later) {
  alarms |= later.alarms;
  alarm_step = std::max(alarm_step, later.alarm_step);
  alarm_rank = std::max(alarm_rank, later.alarm_rank);
  if (trouble == Cause::none) trouble = later.trouble;
  first_troubled_step = std::min(first_troubled_step, later.first_troubled_step);
  last_troubled_step = std::max(last_troubled_step, later.last_troubled_step);
  is_troubled = later.is_troubled;
}

std::vector<std::int64_t> AlarmNews::to_values() const {
  // The gravest cause has the lowest number.
  std::vector<std::int64_t> values{alarm_step,
                                   alarm_rank,
                                   trouble == Cause::none ? -kNoTrouble : -static_cast<std::int64_t>(trouble),
                                   -first_troubled_step,
                                   last_troubled_step,
                                   is_troubled ? 1 : 0};
  for (std::size_t i = kFirstAlarmBit; i < kCauseCount; ++i) values.push_back(alarms[i] ? 1 : 0);
  return values;
}

AlarmNews AlarmNews::from_values(std::span<const std::int64_t> values) {
  AlarmNews news{{},         values[0], values[1],     static_cast<Cause>(-values[2] % kNoTrouble),
                 -values[3], values[4], values[5] != 0};
  const auto bits = values.last(kCauseCount - kFirstAlarmBit);
  for (std::size_t i = 0; i < bits.size(); ++i) news.alarms[kFirstAlarmBit + i] = bits[i] != 0;
  return news;
}

}  // namespace ckptd
