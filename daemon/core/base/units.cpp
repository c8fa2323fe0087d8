#include "daemon/core/base/units.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

namespace ckptd {
namespace {

// Takes a number and the unit after it off the front.
std::optional<std::pair<double, std::string_view>> take_quantity(std::string_view& text) {
  double number = 0;
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, std::chars_format::fixed);
  if (error != std::errc{} || !std::isfinite(number) || number < 0) return std::nullopt;
  text.remove_prefix(static_cast<std::size_t>(end - text.data()));
  const std::string_view unit = text.substr(0, text.find_first_of("0123456789"));
  text.remove_prefix(unit.size());
  return std::pair(number, unit);
}

std::optional<double> seconds_in(std::string_view unit) {
  if (unit == "ms") return 0.001;
  if (unit.size() > 2 && unit.ends_with('s')) unit.remove_suffix(1);
  if (unit == "s" || unit == "sec" || unit == "second") return 1;
  if (unit == "m" || unit == "min" || unit == "minute") return 60;
  if (unit == "h" || unit == "hr" || unit == "hour") return 3600;
  if (unit == "d" || unit == "day") return 86400;
  if (unit == "w" || unit == "week") return 7 * 86400;
  return std::nullopt;
}

// Without an exponent, which the parsers do not take.
std::string decimal(double number) {
  std::array<char, 64> digits{};
  std::string text(digits.data(),
                   std::to_chars(digits.begin(), digits.end(), number, std::chars_format::fixed, 9).ptr);
  text.erase(text.find_last_not_of('0') + 1);
  if (text.ends_with('.')) text.pop_back();
  return text;
}

}  // namespace

std::string spell_bytes(std::uint64_t bytes) {
  constexpr std::array<std::pair<std::uint64_t, const char*>, 8> kUnits{{{1ULL << 40, "TiB"},
                                                                         {1'000'000'000'000, "TB"},
                                                                         {1 << 30, "GiB"},
                                                                         {1'000'000'000, "GB"},
                                                                         {1 << 20, "MiB"},
                                                                         {1'000'000, "MB"},
                                                                         {1 << 10, "KiB"},
                                                                         {1'000, "kB"}}};
  for (const auto& [size, unit] : kUnits) {
    if (bytes % size == 0) return std::to_string(bytes / size) + unit;
  }
  return std::to_string(bytes) + "B";
}

std::string spell_seconds(double seconds) {
  if (std::fmod(seconds, 3600) == 0) return decimal(seconds / 3600) + "h";
  return std::fmod(seconds, 60) == 0 ? decimal(seconds / 60) + "m" : decimal(seconds) + "s";
}

std::string spell_percentage(double share) { return decimal(100 * share) + "%"; }

std::string folded(std::string_view text) {
  std::string out;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if (text.substr(i, 2) == "\xc2\xa0") {  // a no-break space, as pasted from a web page
      ++i;
    } else if (std::isspace(byte) == 0) {
      out += static_cast<char>(std::tolower(byte));
    }
  }
  return out;
}

std::optional<double> parse_bytes(std::string_view text) {
  const std::string clean = folded(text);
  std::string_view rest = clean;
  const auto quantity = take_quantity(rest);
  if (!quantity || !rest.empty()) return std::nullopt;
  const auto [number, unit] = *quantity;
  if (unit.empty() || unit == "b" || unit == "bytes") return number;
  const std::size_t power = std::string_view("kmgtp").find(unit[0]);
  const std::string_view suffix = unit.substr(1);
  if (power == std::string_view::npos ||
      !(suffix.empty() || suffix == "i" || suffix == "ib" || suffix == "b")) {
    return std::nullopt;
  }
  // A bare letter is binary, as it is for systemd, Slurm and Docker.
  return number * std::pow(suffix == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
}

std::optional<double> parse_seconds(std::string_view text) {
  const std::string clean = folded(text);
  std::string_view rest = clean;
  double total = 0;
  do {
    const auto quantity = take_quantity(rest);
    const auto unit = quantity ? seconds_in(quantity->second) : std::nullopt;
    if (!unit) return std::nullopt;
    total += quantity->first * *unit;
  } while (!rest.empty());
  return total;
}

std::optional<double> parse_percentage(std::string_view text) {
  const std::string clean = folded(text);
  std::string_view rest = clean;
  const auto quantity = take_quantity(rest);
  if (!quantity || !rest.empty() || quantity->second != "%") return std::nullopt;
  return quantity->first / 100;
}

}  // namespace ckptd
