#include "common/state/json.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/state/tree.hpp"

namespace ckptd {
namespace {

using Json = nlohmann::ordered_json;
using Kind = Value::Kind;

// Leaves room for the records that wrap a user's tree.
constexpr std::size_t kParseDepth = limits::kDepth + 8;

// Takes at most what the value's own text will take from `left_bytes`, and throws if that is not enough.
void spend(const Value& value, std::size_t& left_bytes) {
  const std::size_t least_bytes = value.is(Kind::string) ? value.as_string().size() + 2
                                  : value.is(Kind::list) ? value.as_list().size()
                                  : value.is(Kind::dict) ? value.as_dict().size()
                                                         : 1;
  if (least_bytes > left_bytes) {
    fail(ErrorCode::invalid_argument, "as JSON it exceeds the limit of ", format_bytes(limits::kJsonBytes),
         ". Put large values in the state");
  }
  left_bytes -= least_bytes;
}

Json convert(const Value& value, std::size_t depth, std::size_t& left_bytes);

// The object's own `[]` searches all its entries. Of equal keys, the last one's value counts.
Json convert_dict(const Dict& entries, std::size_t depth, std::size_t& left_bytes) {
  Json::object_t object;
  object.reserve(entries.size());
  std::unordered_map<std::string, std::size_t> positions;
  for (const auto& [key, item] : entries) {
    spend(key, left_bytes);
    const auto [known, added] = positions.try_emplace(value_text(key), object.size());
    if (added) object.emplace_back(known->first, nullptr);
    (object.begin() + static_cast<std::ptrdiff_t>(known->second))->second =
        convert(item, depth + 1, left_bytes);
  }
  return object;
}

Json convert(const Value& value, std::size_t depth, std::size_t& left_bytes) {
  spend(value, left_bytes);
  if (depth > kParseDepth) fail(ErrorCode::invalid_argument, "it is nested too deeply");
  switch (value.kind()) {
    case Kind::none:
      return nullptr;
    case Kind::boolean:
      return value.as_bool();
    case Kind::integer:
      return value.as_int();
    case Kind::real:
      if (std::isnan(value.as_real())) return "nan";
      if (std::isinf(value.as_real())) return value.as_real() > 0 ? "inf" : "-inf";
      return value.as_real();
    case Kind::string:
      return value.as_string();
    case Kind::list: {
      Json array = Json::array();
      for (const Value& item : value.as_list()) array.push_back(convert(item, depth + 1, left_bytes));
      return array;
    }
    case Kind::dict:
      return convert_dict(value.as_dict(), depth, left_bytes);
    default:
      fail(ErrorCode::invalid_argument, "JSON cannot hold ", kind_name(value.kind()));
  }
}

std::string dump(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

// Builds Values straight from the parser's events.
class Builder {
 public:
  bool null() { return add({}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) {
    return value > INT64_MAX ? add(static_cast<double>(value)) : add(value);
  }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(Dict{}); }
  bool start_array(std::size_t /*size*/) { return open(List{}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool key(std::string& name) {
    open_.back().as_dict().emplace_back(std::move(name), Value());
    return true;
  }
  static bool parse_error(std::size_t position, const std::string& /*token*/,
                          const std::exception& /*error*/) {
    fail(ErrorCode::corrupt, "it is not valid JSON at byte ", position);
  }
  Value take() { return std::move(root_); }

 private:
  bool open(Value container) {
    if (open_.size() > kParseDepth) fail(ErrorCode::corrupt, "it is nested too deeply");
    open_.push_back(std::move(container));
    return true;
  }
  bool close() {
    Value container = std::move(open_.back());
    open_.pop_back();
    return add(std::move(container));
  }
  bool add(Value value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (open_.back().is(Kind::list)) {
      open_.back().as_list().push_back(std::move(value));
    } else {
      open_.back().as_dict().back().second = std::move(value);
    }
    return true;
  }

  std::vector<Value> open_;
  Value root_;
};

double real_from(const Value& value) {
  if (!value.is(Kind::string)) return value.as_real();
  const std::string& text = value.as_string();
  if (text == "inf") return HUGE_VAL;
  if (text == "-inf") return -HUGE_VAL;
  if (text == "nan") return std::nan("");
  fail(ErrorCode::invalid_argument, "expected a number but found ", in_quotes(text));
}

void compare(const Value* before, const Value* after, std::string& path, std::vector<std::string>& out) {
  if (before != nullptr && after != nullptr && before->is(Kind::dict) && after->is(Kind::dict)) {
    std::unordered_map<std::string, const Value*> unmatched;
    for (const auto& [key, item] : after->as_dict()) unmatched.emplace(value_text(key), &item);
    for (const auto& [key, item] : before->as_dict()) {
      const PathScope scope(path, key);
      const auto partner = unmatched.extract(value_text(key));
      compare(&item, partner.empty() ? nullptr : partner.mapped(), path, out);
    }
    for (const auto& [key, item] : after->as_dict()) {
      const PathScope scope(path, key);
      if (unmatched.contains(value_text(key))) compare(nullptr, &item, path, out);
    }
    return;
  }
  // The unordered type compares objects within lists whatever their order, and 1 with 1.0.
  const auto parsed = [](const Value* value) { return nlohmann::json::parse(to_json(*value)); };
  if (before != nullptr && after != nullptr && parsed(before) == parsed(after)) return;
  const auto shown = [](const Value* value) { return value != nullptr ? to_json(*value) : "unset"; };
  out.push_back(cat(path.empty() ? "the whole" : in_quotes(path), " was ", shown(before), " and is now ",
                    shown(after)));
}

}  // namespace

std::string to_json(const Value& value, int indent) {
  std::size_t left_bytes = SIZE_MAX;
  return dump(convert(value, 0, left_bytes), indent);
}

std::size_t json_size(const std::string& text) {
  const auto is_plain = [](char byte) { return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\'; };
  return std::ranges::all_of(text, is_plain) ? text.size() : dump(text, -1).size() - 2;
}

Value from_json(std::string_view text) {
  Builder builder;
  Json::sax_parse(text, &builder);
  return builder.take();
}

Value from_user_json(std::string_view text, std::string_view what) {
  constexpr std::size_t kMostBytes = 8 * limits::kJsonBytes;  // leaves room for indentation
  if (text.size() > kMostBytes) {
    fail(ErrorCode::invalid_argument, "cannot record ", format_bytes(text.size()), " of ", what,
         ": that is beyond the limit. Put large values in the state");
  }
  try {
    return from_json(text);
  } catch (const CorruptCheckpoint& error) {
    fail(ErrorCode::invalid_argument, "cannot read `", what, "`: ", error.what());
  }
}

std::string bounded_json(const Value& value, std::string_view what) {
  std::string text;
  try {
    std::size_t left_bytes = limits::kJsonBytes;
    text = dump(convert(value, kParseDepth - limits::kDepth, left_bytes), -1);
  } catch (const Error& error) {
    fail(ErrorCode::invalid_argument, "cannot record the ", what, ": ", error.what());
  }
  if (text.size() > limits::kJsonBytes) {
    fail(ErrorCode::invalid_argument, "cannot record ", format_bytes(text.size()), " of ", what,
         ": the limit is ", format_bytes(limits::kJsonBytes), ". Put large values in the state");
  }
  return text;
}

Value metrics_to_value(const Metrics& metrics) {
  Dict out;
  for (const auto& [name, metric] : metrics) {
    const auto* values = std::get_if<std::vector<double>>(&metric);
    out.emplace_back(name, values != nullptr ? Value(List(values->begin(), values->end()))
                                             : Value(std::get<double>(metric)));
  }
  return out;
}

Metrics metrics_from_value(const Value& value) {
  Metrics metrics;
  for (const auto& [name, item] : value.as_dict()) {
    if (item.is(Kind::list)) {
      std::vector<double> values;
      for (const Value& element : item.as_list()) values.push_back(real_from(element));
      metrics[name.as_string()] = std::move(values);
    } else {
      metrics[name.as_string()] = real_from(item);
    }
  }
  return metrics;
}

Value info_to_value(const CheckpointInfo& info) {
  return Dict{{"step", info.step},
              {"attempt", info.attempt},
              {"time", info.time},
              {"path", info.path.string()},
              {"reason", info.reason},
              {"detail", info.detail},
              {"metrics", metrics_to_value(info.metrics)},
              {"metadata", info.metadata},
              {"raw_bytes", info.raw_bytes},
              {"written_bytes", info.written_bytes},
              {"is_differential", info.is_differential},
              {"bases", List(info.bases.begin(), info.bases.end())},
              {"validated", info.validated},
              {"temporary", info.temporary},
              {"pinned", info.pinned},
              {"healthy", info.healthy},
              {"checksum", info.checksum}};
}

std::vector<std::string> json_differences(const Value& before, const Value& after) {
  std::vector<std::string> out;
  std::string path;
  compare(&before, &after, path, out);
  return out;
}

}  // namespace ckptd
