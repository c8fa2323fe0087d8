#pragma once

// How many columns of a terminal some UTF-8 takes.

#include <cstddef>
#include <string>
#include <string_view>

namespace ckptd::cli {

std::size_t width_of(std::string_view text);
// The start of `text` that fits, in whole characters with their accents.
std::string_view cut_to_width(std::string_view text, std::size_t columns);
std::string padded(std::string text, std::size_t columns);

}  // namespace ckptd::cli
