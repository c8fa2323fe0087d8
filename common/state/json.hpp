#pragma once

// JSON as Values, so that one file alone includes the heavy parser.

#include <string>
#include <string_view>

#include "ckptd/info.hpp"
#include "ckptd/value.hpp"

namespace ckptd {

// NaN and the infinities become the strings "nan", "inf" and "-inf". Throws on bytes and tensors.
std::string to_json(const Value& value, int indent = -1);

// Throws CorruptCheckpoint on bad syntax or nesting beyond the limit.
Value from_json(std::string_view text);

// from_json for what a user hands in. Text that is far beyond every limit is refused unread.
Value from_user_json(std::string_view text, std::string_view what);

// The size of a string in JSON, without its quotes.
std::size_t json_size(const std::string& text);

// to_json for what a user hands in; `what` names it in the error when it is too large or not JSON.
std::string bounded_json(const Value& value, std::string_view what);

template <class Range>
List list_of(const Range& items) {
  return {items.begin(), items.end()};
}

Value metrics_to_value(const Metrics& metrics);
Metrics metrics_from_value(const Value& value);
Value info_to_value(const CheckpointInfo& info);

// One line for each path at which two JSON trees differ, such as `"lr" was 0.1 and is now 0.2`.
std::vector<std::string> json_differences(const Value& before, const Value& after);

}  // namespace ckptd
