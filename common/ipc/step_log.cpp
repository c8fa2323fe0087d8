#include "common/ipc/step_log.hpp"

#include <algorithm>
#include <cmath>

namespace ckptd {

void StepSpan::add(const StepSpan& more) {
  if (more.last_step > last_step) {
    last_step = more.last_step;
    last_step_at = more.last_step_at;
  }
  if (more.losses > 0) {
    loss_min = losses > 0 ? std::min(loss_min, more.loss_min) : more.loss_min;
    loss_max = losses > 0 ? std::max(loss_max, more.loss_max) : more.loss_max;
  }
  losses += more.losses;
  loss_sum += more.loss_sum;
  nonfinite_losses += more.nonfinite_losses;
}

void StepLog::add_step(std::int64_t step, double now) {
  if (step <= totals.last_step) return;
  if (totals.first_step < 0) {
    totals.first_step = step;
    totals.first_step_at = now;
  }
  totals.last_step = step;
  totals.last_step_at = now;
  totals.stall_before_last_step_s = totals.stall_s;
  const auto offset = static_cast<std::uint64_t>(step - totals.first_step);
  for (; offset >> span_bits >= kSpans; ++span_bits) {
    for (std::size_t i = 1; i < kSpans; ++i) spans[i / 2].add(std::exchange(spans[i], {}));
  }
  spans[offset >> span_bits].add({step, now});
}

void StepLog::add_loss(std::int64_t step, double loss) {
  if (totals.first_step < 0 || step < totals.first_step || step > totals.last_step) return;
  const StepSpan one = std::isfinite(loss)
                           ? StepSpan{.losses = 1, .loss_sum = loss, .loss_min = loss, .loss_max = loss}
                           : StepSpan{.nonfinite_losses = 1};
  spans[static_cast<std::uint64_t>(step - totals.first_step) >> span_bits].add(one);
}

void StepLog::add_event(std::int64_t step, double now, Cause cause, std::string_view text) {
  Event event{step, now, cause};
  const std::string kept = shortened(text, event.text.size() - 3);
  kept.copy(event.text.data(), event.text.size());
  events[event_count % kEvents] = event;
  ++event_count;
}

}  // namespace ckptd
