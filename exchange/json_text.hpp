#pragma once

// JSON that other programs and people wrote. Faults are thrown without the file's name.

#include <string>
#include <string_view>

#include "ckptd/value.hpp"

namespace ckptd::exchange {

// UTF-8 without a byte-order mark, from that or from UTF-16.
std::string decode_text(std::string_view bytes);

// Takes what `decode_text` does. Python's bare NaN and Infinity become null.
Value parse_json_object(std::string_view bytes);

// In each of these, `what` names the value in the error.
const Value& member(const Value& object, std::string_view name, std::string_view what);
const Dict& entries_of(const Value& object, std::string_view what);  // no key comes twice
const std::string& text_of(const Value& value, std::string_view what);
std::int64_t count_of(const Value& value, std::string_view what);
Shape counts_of(const Value& list, std::string_view what);

}  // namespace ckptd::exchange
