#include "libclient/capture/decision.hpp"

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

  const bool is_owed = cause != Cause::none || situation.has_alarm;
  // An overlapped snapshot may have to be dropped, which one that is owed never is.
  const bool may_overlap = !is_owed;
  // Among ranks, one that is owed must be proposed at once, since a rank may wait for it alone.
  const bool may_use_devices = situation.devices_have_room && !(is_owed && situation.among_ranks);
  const bool allowed = config.capture == CaptureMode::overlap ? may_overlap : may_use_devices;
  return {cause, is_regular(cause), allowed ? config.capture : CaptureMode::blocking};
}

}  // namespace ckptd
