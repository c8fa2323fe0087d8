#pragma once

// What a save should do. These are pure functions.

#include <cstdint>
#include <optional>

#include "common/ipc/protocol.hpp"

namespace ckptd {

// Whether the schedule names a step since the one saved before, up to this one.
bool is_scheduled(const Schedule& schedule, std::optional<std::int64_t> previous_step, std::int64_t step);

struct SaveSituation {
  std::int64_t step = 0;
  std::optional<std::int64_t> previous_step;
  bool is_demanded = false;
  bool is_final = false;
  bool has_alarm = false;
  bool among_ranks = false;
  bool devices_have_room = true;  // for a second copy of the state
};

struct SaveDecision {
  Cause cause = Cause::none;    // why it must reach the disk, unless that is for an alarm
  bool waits_for_slot = false;  // instead of being skipped
  protocol::CaptureMode mode = protocol::CaptureMode::blocking;
};

SaveDecision decide_save(const protocol::ClientConfig& config, const SaveSituation& situation);

}  // namespace ckptd
