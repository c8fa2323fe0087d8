#include "common/state/tree.hpp"

#include <array>

#include <algorithm>
#include "common/os/text.hpp"

namespace ckptd {
namespace {

using Kind = Value::Kind;

void walk(const Value& node, std::string& path,
          const std::function<bool(const std::string&, const Value&)>& visit) {
  if (!visit(path, node)) return;
  if (node.is(Kind::dict)) {
    for (const auto& [key, child] : node.as_dict()) {
      const PathScope scope(path, key);
      walk(child, path, visit);
    }
  } else if (node.is(Kind::list)) {
    for (std::size_t i = 0; i < node.as_list().size(); ++i) {
      const PathScope scope(path, i);
      walk(node.as_list()[i], path, visit);
    }
  }
}

}  // namespace

std::string_view kind_name(Kind kind) {
  constexpr std::array kNames{"none",  "a bool", "an integer", "a float", "a string",
                              "bytes", "a list", "a dict",     "a tensor"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::span<const Value> tensor_pieces(const Value& node) {
  if (node.is(Kind::tensor)) return {&node, 1};
  if (!node.is(Kind::list) || node.tag() != tags::kShards) return {};
  const List& items = node.as_list();
  const bool all =
      std::all_of(items.begin(), items.end(), [](const Value& item) { return item.is(Kind::tensor); });
  return all ? std::span(items) : std::span<const Value>();
}

std::string value_text(const Value& value) {
  switch (value.kind()) {
    case Kind::none:
      return "None";
    case Kind::boolean:
      return value.as_bool() ? "True" : "False";
    case Kind::integer:
      return std::to_string(value.as_int());
    case Kind::real:
      return format_real(value.as_real());
    case Kind::string:
      return value.as_string();
    case Kind::bytes:
      return cat("<", value.as_bytes().size(), " bytes>");
    case Kind::list: {
      std::vector<std::string> parts;
      for (const Value& item : value.as_list()) parts.push_back(value_text(item));
      return cat("(", join(parts, ", "), ")");
    }
    case Kind::dict: {
      std::vector<std::string> parts;
      for (const auto& [key, item] : value.as_dict())
        parts.push_back(cat(value_text(key), ": ", value_text(item)));
      return cat("{", join(parts, ", "), "}");
    }
    case Kind::tensor:
      return cat(dtype_name(value.as_tensor().dtype), format_shape(value.as_tensor().shape));
  }
  return {};
}

PathScope::PathScope(std::string& path, const Value& key) : path_(path), length_(path.size()) {
  if (!path.empty()) path += '/';
  if (key.is(Kind::string)) {
    path += key.as_string();
  } else {
    path += value_text(key);
  }
}

std::string path_label(std::string_view path) {
  constexpr std::size_t kShown = 200;
  if (path.empty()) return "the state";
  return in_quotes(shortened(path, kShown));
}

void walk_tree(const Value& root, const std::function<bool(const std::string&, const Value&)>& visit) {
  std::string path;
  walk(root, path, visit);
}

}  // namespace ckptd
