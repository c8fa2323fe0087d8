#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace ckptd {

std::string format_real(double value);

// Joins strings and numbers.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string out;
  const auto append = [&out]<class T>(const T& part) {
    if constexpr (std::is_floating_point_v<T>) {
      out += format_real(part);
    } else if constexpr (std::is_integral_v<T> && !std::is_same_v<T, char>) {
      out += std::to_string(part);
    } else {
      out += part;
    }
  };
  (append(parts), ...);
  return out;
}

std::string join(std::span<const std::string> parts, std::string_view separator);
// With three significant digits.
std::string format_roughly(double value);
std::string format_bytes(std::uint64_t bytes);
std::string format_seconds(double seconds);
std::string format_shape(std::span<const std::int64_t> shape);
std::string format_hex(std::uint64_t value);

// The first code point of some text and its size in bytes, which is 0 for what is not UTF-8.
std::pair<std::uint32_t, std::size_t> first_character(std::string_view text);
// The start of `text` that fits, in whole characters with their accents.
std::string_view cut_text(std::string_view text, std::size_t most_bytes);
// The same, with "..." after it if anything was cut.
std::string shortened(std::string_view text, std::size_t most_bytes);

// Escapes control characters, so that a user's text cannot forge a log line or drive a terminal.
std::string printable(std::string_view text);
std::string in_quotes(std::string_view text);

// The variable's value, or an empty string.
std::string environment(const char* name);

}  // namespace ckptd
