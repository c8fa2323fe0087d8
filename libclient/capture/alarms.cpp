#include "libclient/capture/alarms.hpp"

#include <algorithm>

#include "common/os/limits.hpp"
#include "common/state/description.hpp"

namespace ckptd {

void Alarms::raise(std::int64_t step, const HealthMonitor::Verdict& verdict) {
  AlarmNews seen{verdict.alarms};
  if (verdict.trouble != Cause::none) {
    seen.trouble = verdict.trouble;
    seen.first_troubled_step = seen.last_troubled_step = step;
  }
  if (const Cause alarm = gravest_of(verdict.alarms); alarm != Cause::none) {
    if (waiting_ == Cause::none || alarm < waiting_) waiting_ = alarm;
    seen.alarm_step = step;
    seen.alarm_rank = rank_;
    if (threatens_weights(alarm) && figures_.empty()) figures_ = verdict.figures;
  }
  news_.add(seen);
}

AlarmNews Alarms::take_news() {
  news_.is_troubled = monitor_.is_troubled();
  return std::exchange(news_, {});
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
  news_ = {};
  figures_.clear();
}

void Alarms::rearm_at(std::int64_t step) {
  HealthMonitor kept = monitor_;
  kept.rearm_at(step);
  forget_history();
  monitor_ = kept;
  waiting_ = Cause::none;
  troubled_step_ = -1;
}

}  // namespace ckptd
