#include "cli/report/axes.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "cli/report/views.hpp"

namespace ckptd::cli::story {
namespace {

// Beyond this, differences would overflow.
constexpr double kLargestValue = 1e300;
constexpr int kMostTicks = 12;

// The first of 1, 2 and 5 times a power of ten that is at least this.
double round_interval(double least) {
  const double power = std::pow(10, std::floor(std::log10(least)));
  return power * (least <= power ? 1 : least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
}

double round_time_interval(double least_s) {
  constexpr double kDay_s = 86400;
  if (least_s <= 10) return round_interval(least_s);
  for (const double interval_s : {15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200}) {
    if (interval_s >= least_s) return interval_s;
  }
  return kDay_s * round_interval(std::max(least_s / kDay_s, 1.0));
}

std::string elapsed_label(double seconds, double interval_s) {
  if (seconds == 0) return "0";
  if (interval_s >= 86400) return cat(seconds / 86400, " d");
  if (interval_s >= 3600) return cat(seconds / 3600, " h");
  return interval_s >= 60 ? cat(seconds / 60, " min") : cat(seconds, " s");
}

}  // namespace

ValueAxis::ValueAxis(double low, double high)
    : low_(low), high_(std::max({high, low + 1, low * (1 + 1e-9)})) {}

ValueAxis ValueAxis::for_losses(const std::vector<double>& losses) {
  std::vector<double> sorted = losses;
  for (double& loss : sorted) loss = std::clamp(loss, -kLargestValue, kLargestValue);
  // The first loss is often the highest, and belongs on the scale unless it stands alone.
  const double first = sorted.size() > 1 ? std::min(sorted[0], 10 * std::abs(sorted[1])) : sorted[0];
  std::ranges::sort(sorted);
  // Most of a run may have diverged, so only the lowest quarter says what is ordinary.
  const double lowest = sorted[sorted.size() / 50];
  const double quartile = sorted[sorted.size() / 4];
  const double usual = std::max(first, quartile + 4 * (quartile - lowest));
  const double reach = std::max(usual - lowest, std::abs(usual) / 2);
  const double low = *std::ranges::lower_bound(sorted, lowest - 2 * reach);
  const double high = *std::prev(std::ranges::upper_bound(sorted, usual + reach));

  ValueAxis axis(0, 1);
  axis.is_whole_ = false;
  axis.is_logarithmic_ = low > 1 / kLargestValue && high > 30 * low;
  axis.low_ = axis.is_logarithmic_ ? std::log10(low) : low;
  axis.high_ = axis.is_logarithmic_ ? std::log10(high) : high;
  const double least =
      axis.high_ == axis.low_ ? (high == 0 ? 1 : std::abs(high) / 10) : std::abs(axis.high_) * 1e-5;
  const double margin = std::max({(axis.high_ - axis.low_) / 20, least, 1 / kLargestValue});
  axis.low_ -= margin;
  axis.high_ += margin;
  return axis;
}

double ValueAxis::position(double value) const {
  const double scaled = is_logarithmic_ ? std::log10(std::max(value, 1 / kLargestValue)) : value;
  return std::clamp((scaled - low_) / (high_ - low_), -1.0, 2.0);
}

std::vector<Tick> ValueAxis::ticks() const {
  const double range = high_ - low_;
  const double interval = std::max(round_interval(range / 8), is_whole_ || is_logarithmic_ ? 1.0 : 0.0);
  const bool has_halves = is_logarithmic_ && range < 4;
  std::vector<Tick> ticks;
  const auto add = [&](double value) {
    const bool is_count = is_whole_ && value >= 0 && value < 0x1p63;
    if (const double at = position(value); at >= 0 && at <= 1)
      ticks.push_back({at, is_count ? with_commas(static_cast<std::uint64_t>(value)) : cat(value + 0.0)});
  };
  for (int index = 0; index < kMostTicks; ++index) {
    const double scaled = (std::floor(low_ / interval) + index) * interval;
    add(is_logarithmic_ ? std::pow(10, scaled) : scaled);
    if (has_halves) add(3 * std::pow(10, scaled));
  }
  return ticks;
}

TimeAxis::TimeAxis(std::vector<Stretch> busy) {
  std::ranges::sort(busy, {}, &Stretch::from);
  double busy_s = 0;
  for (const auto& [from, to] : busy) busy_s += to - from;
  const double longest_wait_s = busy_s > 0 ? busy_s / std::clamp<double>(busy.size(), 8, 50) : HUGE_VAL;
  knots_.push_back({busy[0].from, 0, false});
  const auto extend = [this](double time, double most_s) {
    const Knot last = knots_.back();
    if (time <= last.time) return;
    knots_.push_back({time, last.drawn_s + std::min(time - last.time, most_s), time - last.time > most_s});
    has_cuts_ = has_cuts_ || knots_.back().ends_cut;
  };
  for (const auto& [from, to] : busy) {
    extend(from, longest_wait_s);
    extend(to, HUGE_VAL);
  }
  if (knots_.size() == 1) knots_.push_back({knots_[0].time + 1, 1, false});
}

double TimeAxis::position(double time) const {
  const auto after = std::ranges::lower_bound(knots_, time, {}, &Knot::time);
  if (after == knots_.begin()) return 0;
  if (after == knots_.end()) return 1;
  const Knot& before = *std::prev(after);
  const double share = (time - before.time) / (after->time - before.time);
  return std::lerp(before.drawn_s, after->drawn_s, share) / knots_.back().drawn_s;
}

std::vector<Tick> TimeAxis::ticks() const {
  constexpr double kLeastApart = 0.07;
  const double start = knots_[0].time;
  const double interval_s = round_time_interval(knots_.back().drawn_s / 10);
  std::vector<Tick> ticks;
  for (std::size_t index = 1; index < knots_.size(); ++index) {
    if (knots_[index].ends_cut) continue;
    const double first = std::ceil((knots_[index - 1].time - start) / interval_s);
    for (int count = 0; count < kMostTicks && start + (first + count) * interval_s <= knots_[index].time;
         ++count) {
      const double elapsed_s = (first + count) * interval_s;
      const double at = position(start + elapsed_s);
      if (ticks.empty() || at >= ticks.back().at + kLeastApart)
        ticks.push_back({at, elapsed_label(elapsed_s, interval_s)});
    }
  }
  return ticks;
}

}  // namespace ckptd::cli::story
