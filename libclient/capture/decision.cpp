#include "libclient/capture/decision.hpp"

#include <algorithm>
#include <utility>

namespace ckptd {

bool is_scheduled(const Schedule& schedule, std::optional<std::int64_t> previous_step, std::int64_t step) {
  return step > 0 && schedule.due(previous_step && *previous_step <= step ? *previous_step : step - 1, step);
}

SaveDecision decide_save(const protocol::ClientConfig& config, const SaveSituation& situation) {
  using protocol::CaptureMode;
  Cause cause = Cause::none;
  if (is_scheduled(config.schedule, situation.previous_step, situation.step)) cause = Cause::scheduled;
  if (situation.is_demanded) cause = Cause::demanded;
  if (situation.is_final) cause = Cause::closing;
  if (cause == Cause::none && situation.may_roll_back) return {.is_skipped = true};
  if (cause == Cause::none && situation.admission != Admission::kept) {
    const bool is_urged = situation.urge != Cause::none;
    if (situation.admission == Admission::skipped && !is_urged) return {.is_skipped = true};
    cause = is_urged ? situation.urge : Cause::timed;
  }

  const bool is_owed = cause != Cause::none || situation.has_alarm;
  // An overlapped snapshot may have to be dropped, which one that is owed never is.
  const bool may_overlap = !is_owed;
  // Among ranks, one that is owed must be proposed at once, since a rank may wait for it alone.
  const bool may_use_devices = situation.devices_have_room && !(is_owed && situation.among_ranks);
  const bool allowed = config.capture == CaptureMode::overlap ? may_overlap : may_use_devices;
  if (situation.streams) return {cause, true};  // it has to wait for the disk anyway
  return {cause, is_regular(cause), allowed ? config.capture : CaptureMode::blocking};
}

bool WriteAllowance::has_room(double written_s, double now_s) {
  const double passed_s = std::max(0.0, now_s - std::exchange(updated_at_s_, now_s));
  const double spent_s =
      std::max(0.0, written_s - std::exchange(written_s_, written_s));  // a new daemon counts anew
  credit_s_ = std::min(kBurst_s, credit_s_ + share_ * passed_s) - spent_s;
  return credit_s_ > 0;
}

}  // namespace ckptd
