#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/policy/triggers.hpp"

namespace ckptd {

// What a rank's metrics have shown since it last told the others, or what all ranks' have.
struct AlarmNews {
  CauseSet alarms;
  std::int64_t alarm_step = -1;  // the last at which one was raised
  std::int64_t alarm_rank = -1;  // the highest that raised one
  // Of the steps that showed trouble, with or without an alarm.
  Cause trouble = Cause::none;
  std::int64_t first_troubled_step = INT64_MAX;
  std::int64_t last_troubled_step = -1;
  bool is_troubled = false;  // still

  [[nodiscard]] bool has_threat() const;  // an alarm that threatens the weights
  // Adds what was seen later.
  void add(const AlarmNews& later);

  // The greatest of each value, over all ranks, is the job's news.
  [[nodiscard]] std::vector<std::int64_t> to_values() const;
  static AlarmNews from_values(std::span<const std::int64_t> values);
};

}  // namespace ckptd
