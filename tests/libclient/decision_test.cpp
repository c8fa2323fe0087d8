// What a save decides, and where it stands in its history.

#include "libclient/capture/decision.hpp"
#include "libclient/capture/timeline.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {

TEST_CASE("A snapshot that must reach the disk waits for a slot, and is never overlapped") {
  using protocol::CaptureMode;
  const protocol::ClientConfig overlap{.schedule = {{{10}}}, .capture = CaptureMode::overlap};
  const SaveDecision ordinary = decide_save(overlap, {.step = 9, .previous_step = 8});
  CHECK((ordinary.cause == Cause::none && !ordinary.waits_for_slot && ordinary.mode == CaptureMode::overlap));
  const SaveDecision passed_over = decide_save(overlap, {.step = 12, .previous_step = 8});
  CHECK((passed_over.cause == Cause::scheduled && passed_over.waits_for_slot &&
         passed_over.mode == CaptureMode::blocking));
  const SaveDecision alarmed = decide_save(overlap, {.step = 1, .has_alarm = true});
  CHECK((!alarmed.waits_for_slot && alarmed.mode == CaptureMode::blocking));

  const protocol::ClientConfig device{.capture = CaptureMode::device};
  CHECK(decide_save(device, {.is_demanded = true}).mode == CaptureMode::device);
  CHECK(decide_save(device, {.is_demanded = true, .among_ranks = true}).mode == CaptureMode::blocking);
  CHECK(decide_save(device, {.devices_have_room = false}).mode == CaptureMode::blocking);
}

TEST_CASE("Only a lower step, or a restore from before the last save, starts a new attempt") {
  using Transition = Timeline::Transition;
  Timeline timeline(0);
  const Timeline::Reading step_50{
      .id = {1, 50}, .newest_listed = {1, 50}, .is_whole = true, .named_no_step = false};
  timeline.on_restored(step_50);
  CHECK((!timeline.go_back_for(3) && timeline.transition_to(3) == Transition::begin));
  timeline.assign_id(2, 5);
  CHECK((timeline.transition_to(5) == Transition::none && timeline.assign_id(2, 5).repeat == 1));
  CHECK(timeline.transition_to(4) == Transition::back_to_lower_step);
  timeline.on_restored(step_50);
  CHECK((!timeline.go_back_for(6) && timeline.transition_to(6) == Transition::none));
  CHECK((timeline.go_back_for(51) && timeline.transition_to(51) == Transition::back_after_restore));
  timeline.assign_id(3, 51);
  CHECK(timeline.transition_to(52) == Transition::none);
}

}  // namespace ckptd::test
