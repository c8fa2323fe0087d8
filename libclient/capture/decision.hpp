#pragma once

// What a save should do. Nothing here does any I/O.

#include <cstdint>
#include <optional>

#include "common/ipc/protocol.hpp"

namespace ckptd {

// Whether the schedule names a step since the one saved before, up to this one.
bool is_scheduled(const Schedule& schedule, std::optional<std::int64_t> previous_step, std::int64_t step);

// What the rings allow a save that the policy has not asked for. A job has that of its most restricted rank.
enum class Admission : std::uint8_t {
  kept,     // it stays in memory until a newer one replaces it
  written,  // there is room for only one snapshot, so it has to go to disk
  skipped,
};

struct SaveSituation {
  std::int64_t step = 0;
  std::optional<std::int64_t> previous_step;
  bool is_demanded = false;
  bool is_final = false;
  bool has_alarm = false;
  bool among_ranks = false;
  bool devices_have_room = true;  // for a second copy of the state
  Admission admission = Admission::kept;
  Cause urge = Cause::none;  // an alarm or the timer, as far as all ranks know
  bool streams = false;
  bool may_roll_back = false;  // next, to a snapshot that this one would replace
};

struct SaveDecision {
  Cause cause = Cause::none;    // why it must reach the disk, unless that is for an alarm
  bool waits_for_slot = false;  // instead of being skipped
  protocol::CaptureMode mode = protocol::CaptureMode::blocking;
  bool is_skipped = false;  // even if there is a free slot
};

SaveDecision decide_save(const protocol::ClientConfig& config, const SaveSituation& situation);

// Keeps the writes that nobody has asked for within a share of the time, so that a ring of one slot does not
// wear out the disk.
class WriteAllowance {
 public:
  explicit WriteAllowance(double share) : share_(share) {}
  // `written_s` is how long all of the daemon's writes for this rank have taken.
  bool has_room(double written_s, double now_s);

 private:
  static constexpr double kBurst_s = 5;

  const double share_;
  double credit_s_ = kBurst_s;
  double written_s_ = 0;
  double updated_at_s_ = 0;
};

}  // namespace ckptd
