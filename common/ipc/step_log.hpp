#pragma once

// What a trainer notes about one attempt, for `ckpt report`. It lies in memory that the daemon shares, so
// noting costs no I/O and a kill loses nothing. Its size is fixed, and nothing's safety depends on it.
// Times are seconds since the Unix epoch, and names that end in `_s` are durations.

#include <array>
#include <cstdint>
#include <string_view>

#include "common/state/checkpoint_id.hpp"

namespace ckptd {

struct StepTotals {
  std::uint32_t attempt = 0;  // 0 until the trainer has begun to note
  double began_at = 0;        // when it opened the run, or began the restore by which it went back
  // The state that it went on from. Its attempt is 0 if there was none.
  CheckpointId restored;
  std::uint8_t restored_from = 0;  // a ckptd::Source
  double restore_s = 0;
  // Of the steps that it passed to `save` or `should_checkpoint`. Both are -1 before the first.
  std::int64_t first_step = -1;
  std::int64_t last_step = -1;
  double first_step_at = 0;
  double last_step_at = 0;
  std::uint64_t saves = 0;  // with those that were skipped
  std::uint64_t skips = 0;
  double stall_s = 0;  // that the training thread spent in `save`, `fence`, `wait` and `flush`
  double stall_before_last_step_s = 0;  // the part of that before `last_step_at`
  double longest_stall_s = 0;
  std::uint64_t alarms = 0;
  std::int64_t rolled_back_to = -1;  // the step, if it ended with a rollback
  CKPTD_FIELDS(attempt, began_at, restored, restored_from, restore_s, first_step, last_step, first_step_at,
               last_step_at, saves, skips, stall_s, stall_before_last_step_s, longest_stall_s, alarms,
               rolled_back_to)
};

// Some steps in a row. Each span is one step until there are too many, and then neighbours are joined.
struct StepSpan {
  std::int64_t last_step = -1;  // -1 if it has none
  double last_step_at = 0;
  // Of the finite losses.
  std::uint64_t losses = 0;
  double loss_sum = 0;
  double loss_min = 0;
  double loss_max = 0;
  std::uint64_t nonfinite_losses = 0;
  CKPTD_FIELDS(last_step, last_step_at, losses, loss_sum, loss_min, loss_max, nonfinite_losses)

  void add(const StepSpan& more);
};

struct StepLog {
  static constexpr std::size_t kSpans = 512;
  static constexpr std::size_t kEvents = 32;

  // An alarm, or with Cause::none a rollback.
  struct Event {
    std::int64_t step = 0;
    double time = 0;
    Cause cause = Cause::none;
    std::array<char, 303> text{};  // ends at its first zero byte, if it has one
  };

  StepTotals totals;
  std::uint64_t event_count = 0;  // the newest is at (event_count - 1) % kEvents
  std::array<Event, kEvents> events{};
  std::uint32_t span_bits = 0;  // a span has 2 to this power of steps
  std::array<StepSpan, kSpans> spans{};

  void add_step(std::int64_t step, double now);
  // Ignores a step that `add_step` has not reached.
  void add_loss(std::int64_t step, double loss);
  void add_event(std::int64_t step, double now, Cause cause, std::string_view text);
};

}  // namespace ckptd
