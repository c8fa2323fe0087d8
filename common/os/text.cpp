#include "common/os/text.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstdio>
#include <cstdlib>

namespace ckptd {
namespace {

template <class... Args>
std::string printed(const char* format, Args... args) {
  std::array<char, 64> buffer{};
  std::snprintf(buffer.data(), buffer.size(), format, args...);
  return buffer.data();
}

// Whether it only modifies the character before it: an accent, a joiner, a variation or a skin tone.
bool is_modifier(std::uint32_t point) {
  return (point >= 0x300 && point <= 0x36f) || point == 0x200d || (point >= 0x20d0 && point <= 0x20ff) ||
         point == 0x3099 || point == 0x309a || (point >= 0xfe00 && point <= 0xfe0f) ||
         (point >= 0x1f3fb && point <= 0x1f3ff);
}

}  // namespace

std::pair<std::uint32_t, std::size_t> first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto size = static_cast<std::size_t>(std::countl_one(lead));
  if (size == 0) return {lead, 1};
  if (size == 1 || size > 4 || size > text.size()) return {};
  std::uint32_t point = lead & (0x7fU >> size);
  for (const char byte : text.substr(1, size - 1)) {
    if ((byte & 0xc0) != 0x80) return {};
    point = point << 6 | (byte & 0x3f);
  }
  constexpr std::array<std::uint32_t, 5> kLeast{0, 0, 0x80, 0x800, 0x10000};
  if (point < kLeast.at(size) || point > 0x10ffff || point >> 11 == 0x1b) return {};
  return {point, size};
}

std::string_view cut_text(std::string_view text, std::size_t most_bytes) {
  if (text.size() <= most_bytes) return text;
  std::size_t end = 0;
  bool is_joined = false;
  for (std::size_t at = 0; at <= most_bytes;) {
    const auto [point, size] = first_character(text.substr(at));
    if (!is_joined && !is_modifier(point)) end = at;
    is_joined = point == 0x200d;
    at += std::max<std::size_t>(size, 1);
  }
  return text.substr(0, end);
}

std::string shortened(std::string_view text, std::size_t most_bytes) {
  return cat(cut_text(text, most_bytes), text.size() > most_bytes ? "..." : "");
}

std::string format_real(double value) { return printed("%.6g", value); }

std::string format_hex(std::uint64_t value) {
  return printed("%016llx", static_cast<unsigned long long>(value));
}

std::string join(std::span<const std::string> parts, std::string_view separator) {
  std::string out;
  for (const auto& part : parts) {
    if (&part != parts.data()) out += separator;
    out += part;
  }
  return out;
}

std::string format_roughly(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value, std::chars_format::general, 3).ptr};
}

std::string format_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return cat(bytes, " B");
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return printed("%.1f %s", value, kUnits[unit]);
}

std::string format_seconds(double seconds) {
  if (seconds < 10) return printed("%.2g s", seconds);
  if (seconds < 120) return printed("%.0f s", seconds);
  if (seconds < 7200) return printed("%.0f min", seconds / 60);
  return printed("%.1f h", seconds / 3600);
}

std::string format_shape(std::span<const std::int64_t> shape) {
  std::string out = "(";
  for (std::size_t i = 0; i < shape.size(); ++i) out += cat(i > 0 ? ", " : "", shape[i]);
  return out + ")";
}

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const auto [point, size] = first_character(text);
    if (size == 0 || point < 0x20 || point == 0x7f) {
      out += printed("\\x%02x", static_cast<unsigned char>(text[0]));
    } else if ((point >= 0x80 && point < 0xa0) || (point >= 0x2028 && point <= 0x202e) ||
               (point >= 0x2066 && point <= 0x2069)) {  // C1 controls, line breaks and changes of direction
      out += printed("\\u%04x", point);
    } else {
      out += text.substr(0, size);
    }
    text.remove_prefix(std::max<std::size_t>(size, 1));
  }
  return out;
}

std::string in_quotes(std::string_view text) { return cat('"', printable(text), '"'); }

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace ckptd
