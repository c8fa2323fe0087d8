#include "libclient/capture/alarms.hpp"

#include <algorithm>

#include "common/os/limits.hpp"
#include "common/state/description.hpp"

namespace ckptd {

void Alarms::raise(Cause alarm) {
  if (waiting_ == Cause::none || alarm < waiting_) waiting_ = alarm;
}

std::vector<std::uint64_t> Alarms::mark_trouble(std::int64_t step) {
  // A step's loss is computed before its update, so the last snapshot before an alarm may be ruined already.
  constexpr std::size_t kProtected = 2;
  troubled_step_ = step;
  std::erase_if(untroubled_, [step](const Recent& snapshot) { return snapshot.step >= step; });
  std::vector<std::uint64_t> sequences;
  for (std::size_t i = untroubled_.size() - std::min(untroubled_.size(), kProtected); i < untroubled_.size();
       ++i)
    sequences.push_back(untroubled_[i].sequence);
  return sequences;
}

void Alarms::on_captured(std::uint64_t sequence, std::int64_t step, const Metrics& metrics) {
  if (loss_is_finite(metrics) && step != troubled_step_) untroubled_.push_back({sequence, step});
  if (untroubled_.size() > limits::kSlots) untroubled_.pop_front();
}

void Alarms::forget_history() {
  monitor_ = HealthMonitor(config_);
  untroubled_.clear();
}

}  // namespace ckptd
