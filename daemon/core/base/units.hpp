#pragma once

// Quantities as people write them. Each parser is empty for text that it cannot read with certainty.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace ckptd {

std::optional<double> parse_bytes(std::string_view text);       // "1GiB", "1.5 gb", "512M"
std::optional<double> parse_seconds(std::string_view text);     // "10m", "10 min", "1h30m"
std::optional<double> parse_percentage(std::string_view text);  // "50%" gives 0.5

// The reverse, in the largest unit that loses nothing.
std::string spell_bytes(std::uint64_t bytes);
std::string spell_seconds(double seconds);
std::string spell_percentage(double share);

// Lower case, without spaces.
std::string folded(std::string_view text);

}  // namespace ckptd
