#include "cli/width.hpp"

#include <algorithm>
#include <clocale>
#include <cwchar>

#include "common/os/text.hpp"

namespace ckptd::cli {
namespace {

// The text is UTF-8 whatever the user's locale is. On a system without this one, each character counts once.
std::size_t columns_of(std::uint32_t point) {
  static const locale_t kUtf8 = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  if (point < 0x80 || kUtf8 == nullptr) return 1;
  const locale_t before = ::uselocale(kUtf8);
  const int columns = ::wcwidth(static_cast<wchar_t>(point));
  ::uselocale(before);
  return columns < 0 ? 1 : static_cast<std::size_t>(columns);
}

struct Span {
  std::size_t bytes = 0;
  std::size_t columns = 0;
};

Span measure(std::string_view text, std::size_t most_columns) {
  Span span;
  while (span.bytes < text.size()) {
    const auto [point, size] = first_character(text.substr(span.bytes));
    const std::size_t columns = span.columns + columns_of(point);
    if (columns > most_columns) break;
    span = {span.bytes + std::max<std::size_t>(size, 1), columns};
  }
  return span;
}

}  // namespace

std::size_t width_of(std::string_view text) { return measure(text, SIZE_MAX).columns; }

std::string_view cut_to_width(std::string_view text, std::size_t columns) {
  constexpr std::size_t kMostBytesPerColumn = 16;  // accents take no room, and may come in any number
  return cut_text(text, std::min(measure(text, columns).bytes, kMostBytesPerColumn * columns));
}

std::string padded(std::string text, std::size_t columns) {
  text.append(columns - std::min(columns, width_of(text)), ' ');
  return text;
}

}  // namespace ckptd::cli
