#include "exchange/json_text.hpp"

#include <cmath>
#include <unordered_set>

#include "common/os/fail.hpp"
#include "common/state/json.hpp"

namespace ckptd::exchange {
namespace {

using Kind = Value::Kind;

void append_utf8(std::string& out, std::uint32_t point) {
  if (point < 0x80) return out.push_back(static_cast<char>(point));
  const int tail = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  out.push_back(static_cast<char>((0xff80U >> tail) | (point >> (6 * tail))));
  for (int i = tail - 1; i >= 0; --i) out.push_back(static_cast<char>(0x80 | ((point >> (6 * i)) & 0x3f)));
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  if (bytes.size() % 2 != 0) fail(ErrorCode::corrupt, "it ends within a UTF-16 character");
  const auto unit = [&](std::size_t at) {
    const std::uint32_t first = static_cast<std::uint8_t>(bytes[at]);
    const std::uint32_t second = static_cast<std::uint8_t>(bytes[at + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string out;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    std::uint32_t point = unit(at);
    if (point >> 10 == 0x36 && at + 2 < bytes.size() && unit(at + 2) >> 10 == 0x37) {
      at += 2;
      point = 0x10000 + ((point & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    append_utf8(out, point);
  }
  return out;
}

std::string without_nonfinite(std::string_view text) {
  std::string out;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    std::size_t word_size = 0;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && text.substr(at).starts_with(word)) word_size = word.size();
    }
    if (word_size > 0) {
      out += "null";
      at += word_size - 1;
      continue;
    }
    out += text[at];
    if (text[at] == '"') {
      in_string = !in_string;
    } else if (text[at] == '\\' && at + 1 < text.size()) {
      out += text[++at];
    }
  }
  return out;
}

[[noreturn]] void refuse(const Value& value, std::string_view what, std::string_view wanted) {
  constexpr std::size_t kShown = 60;
  fail(ErrorCode::corrupt, what, " must be ", wanted, ", not ", shortened(to_json(value), kShown));
}

}  // namespace

std::string decode_text(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    return from_utf16(bytes.substr(2), bytes[0] == '\xfe');
  return std::string(bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0));
}

Value parse_json_object(std::string_view bytes) {
  if (bytes.empty()) fail(ErrorCode::corrupt, "it is empty");
  Value root = from_json(without_nonfinite(decode_text(bytes)));
  if (!root.is(Kind::dict)) refuse(root, "it", "a JSON object");
  return root;
}

const Value& member(const Value& object, std::string_view name, std::string_view what) {
  entries_of(object, what);
  const Value* found = object.find(name);
  if (found == nullptr) fail(ErrorCode::corrupt, what, " has no ", in_quotes(name));
  return *found;
}

const Dict& entries_of(const Value& object, std::string_view what) {
  if (!object.is(Kind::dict)) refuse(object, what, "an object");
  std::unordered_set<std::string_view> seen;
  for (const auto& [key, value] : object.as_dict()) {
    if (!seen.insert(key.as_string()).second)
      fail(ErrorCode::corrupt, what, " has ", in_quotes(key.as_string()), " twice");
  }
  return object.as_dict();
}

const std::string& text_of(const Value& value, std::string_view what) {
  if (!value.is(Kind::string)) refuse(value, what, "a string");
  return value.as_string();
}

std::int64_t count_of(const Value& value, std::string_view what) {
  if (value.is(Kind::integer) && value.as_int() >= 0) return value.as_int();
  // Some writers spell 3 as 3.0.
  const double real = value.is(Kind::real) ? value.as_real() : -1;
  if (real < 0 || real > 0x1p53 || real != std::floor(real)) refuse(value, what, "a whole number from 0 up");
  return static_cast<std::int64_t>(real);
}

Shape counts_of(const Value& list, std::string_view what) {
  if (!list.is(Kind::list)) refuse(list, what, "a list");
  const std::string each = cat("each number in ", what);
  Shape counts;
  for (const Value& item : list.as_list()) counts.push_back(count_of(item, each));
  return counts;
}

}  // namespace ckptd::exchange
