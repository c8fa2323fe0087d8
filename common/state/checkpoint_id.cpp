#include "common/state/checkpoint_id.hpp"

#include <algorithm>
#include <array>
#include <charconv>

namespace ckptd {
namespace {

std::string padded(std::int64_t number, std::size_t width) {
  const std::string digits = std::to_string(number);
  return std::string(width > digits.size() ? width - digits.size() : 0, '0') + digits;
}

template <class T>
bool take_number(std::string_view& text, T& number) {
  if (text.empty() || text[0] == '-') return false;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(static_cast<std::size_t>(end - text.data()));
  return error == std::errc{};
}

bool take_dash(std::string_view& text) {
  if (!text.starts_with('-')) return false;
  text.remove_prefix(1);
  return true;
}

constexpr std::array<std::pair<std::string_view, std::string_view>, kCauseCount> kCauses{{
    {"", ""},
    {"scheduled", "the step was on the schedule"},
    {"demanded", "it was asked for"},
    {"closing", "the run was closed"},
    {"timed", "the interval had passed"},
    {"emergency", "the trainer died"},
    {"emergency", "the daemon was told to stop"},
    {"emergency", "`ckpt persist` asked for it"},
    {"health", "it came just before trouble with the loss or the gradients"},
    {"health", "the loss was not finite"},
    {"health", "the loss spiked"},
    {"health", "the gradient norm spiked"},
    {"health", "throughput collapsed"},
    {"health", "GPU utilisation was low"},
    {"health", "GPU utilisation was uneven"},
    {"health", "memory was near its limit"},
    {"health", "communication was saturated"},
    {"health", "replicas that had agreed came to differ"},
}};

constexpr auto kFirstAlarm = static_cast<std::size_t>(Cause::loss_not_finite);
constexpr std::array<std::string_view, kCauseCount - kFirstAlarm> kAlarmNames{
    "loss_not_finite", "loss_spike",      "gradient_spike",    "slowdown",       "gpus_idle",
    "gpus_uneven",     "memory_pressure", "network_saturated", "replicas_differ"};

const auto& describe(Cause cause) {
  const auto index = static_cast<std::size_t>(cause);
  return kCauses[index < kCauseCount ? index : 0];
}

}  // namespace

std::string attempt_name(std::uint32_t attempt) { return padded(attempt, 4); }

std::string CheckpointId::name() const {
  return cat(attempt_name(attempt), '-', padded(step, 9), repeat > 0 ? cat('-', repeat) : "");
}

std::optional<CheckpointId> CheckpointId::parse(std::string_view name) {
  CheckpointId id;
  if (!take_number(name, id.attempt) || !take_dash(name) || !take_number(name, id.step)) return std::nullopt;
  if (take_dash(name) && !take_number(name, id.repeat)) return std::nullopt;
  return name.empty() ? std::optional(id) : std::nullopt;
}

std::string_view alarm_name(Cause cause) {
  return is_alarm(cause) ? kAlarmNames.at(static_cast<std::size_t>(cause) - kFirstAlarm) : "";
}

Cause alarm_named(std::string_view name) {
  const auto index = static_cast<std::size_t>(std::ranges::find(kAlarmNames, name) - kAlarmNames.begin());
  return index < kAlarmNames.size() ? static_cast<Cause>(kFirstAlarm + index) : Cause::none;
}

std::string_view reason_of(Cause cause) { return describe(cause).first; }
std::string_view detail_of(Cause cause) { return describe(cause).second; }

}  // namespace ckptd
