#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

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
std::string format_bytes(std::uint64_t bytes);
std::string format_seconds(double seconds);
std::string format_shape(std::span<const std::int64_t> shape);
std::string format_hex(std::uint64_t value);

// Escapes control characters, so that a user's text cannot forge a log line or drive a terminal.
std::string printable(std::string_view text);
std::string in_quotes(std::string_view text);

// The variable's value, or an empty string.
std::string environment(const char* name);

}  // namespace ckptd
