#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/os/wire.hpp"

namespace ckptd {

// Names a snapshot or a checkpoint within a run. Its order is the order of history.
struct CheckpointId {
  std::uint32_t attempt = 0;
  std::int64_t step = 0;
  std::uint32_t repeat = 0;  // how often this attempt saved this step before
  CKPTD_FIELDS(attempt, step, repeat)

  auto operator<=>(const CheckpointId&) const = default;

  // ATTEMPT-STEP or ATTEMPT-STEP-REPEAT, padded with zeros so that listings sort.
  [[nodiscard]] std::string name() const;
  // Also reads names without the padding.
  static std::optional<CheckpointId> parse(std::string_view name);
};

std::string attempt_name(std::uint32_t attempt);

// Why a snapshot goes to disk. The first three make regular checkpoints, the rest temporary ones.
enum class Cause : std::uint8_t {
  none,
  scheduled,
  demanded,
  closing,
  timed,
  trainer_died,
  daemon_stopping,
  requested,
  before_trouble,
  loss_not_finite,
  loss_spike,
  gradient_spike,
  slowdown,
  gpus_idle,
  gpus_uneven,
  memory_pressure,
  network_saturated,
  replicas_differ,
};
inline constexpr std::size_t kCauseCount = static_cast<std::size_t>(Cause::replicas_differ) + 1;

constexpr bool is_regular(Cause cause) { return cause >= Cause::scheduled && cause <= Cause::closing; }
constexpr bool is_emergency(Cause cause) { return cause >= Cause::trainer_died && cause <= Cause::requested; }
// Whether a newer checkpoint would do as well.
constexpr bool is_replaceable(Cause cause, bool protect = false) {
  return (cause == Cause::timed || is_emergency(cause)) && !protect;
}

// Why a snapshot is persisted, and whether retention must keep it.
struct Terms {
  Cause cause = Cause::none;
  bool protect = false;
  CKPTD_FIELDS(cause, protect)
  bool operator==(const Terms&) const = default;
  [[nodiscard]] bool replaceable() const { return is_replaceable(cause, protect); }
};

constexpr bool is_alarm(Cause cause) {
  return cause > Cause::before_trouble && cause <= Cause::replicas_differ;
}
// As in Save::alarms. Empty for a cause that is no alarm, and Cause::none for an unknown name.
std::string_view alarm_name(Cause cause);
Cause alarm_named(std::string_view name);

std::string_view reason_of(Cause cause);
std::string_view detail_of(Cause cause);

}  // namespace ckptd
