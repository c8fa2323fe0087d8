#include "libclient/api/paths.hpp"

#include <algorithm>
#include <charconv>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/state/tree.hpp"

namespace ckptd {
namespace {

// The child that the front of `path` names, which is then taken off. A key may itself hold slashes.
const Value* take_child(const Value& node, std::string_view& path) {
  const auto take = [&path](std::size_t size) { path.remove_prefix(std::min(path.size(), size + 1)); };
  if (node.is(Value::Kind::list)) {
    const std::string_view name = path.substr(0, path.find('/'));
    std::size_t index = 0;
    const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), index);
    if (error != std::errc{} || end != name.data() + name.size() || index >= node.as_list().size())
      return nullptr;
    take(name.size());
    return &node.as_list()[index];
  }
  if (!node.is(Value::Kind::dict)) return nullptr;
  const Value* found = nullptr;
  std::size_t longest = 0;
  for (const auto& [key, child] : node.as_dict()) {
    const std::string spelled = key.is(Value::Kind::string) ? std::string() : value_text(key);
    const std::string& name = key.is(Value::Kind::string) ? key.as_string() : spelled;
    if (path.starts_with(name) && (path.size() == name.size() || path[name.size()] == '/') &&
        (found == nullptr || name.size() > longest)) {
      found = &child;
      longest = name.size();
    }
  }
  if (found != nullptr) take(longest);
  return found;
}

}  // namespace

void check_path_depth(std::string_view path) {
  if (std::cmp_greater_equal(std::count(path.begin(), path.end(), '/'), limits::kDepth))
    fail(ErrorCode::invalid_argument, path_label(path), " is more than ", limits::kDepth, " levels deep");
}

const Value& value_at(const Value& root, std::string_view path) {
  const Value* node = &root;
  for (std::string_view rest = path; !rest.empty();) {
    node = take_child(*node, rest);
    if (node == nullptr) fail(ErrorCode::not_found, "the state has nothing at ", path_label(path));
  }
  return *node;
}

Value& make_path(Value& root, std::string_view path) {
  check_path_depth(path);
  Value* node = &root;
  for (std::string_view rest = path; !rest.empty();) {
    if (const Value* child = take_child(*node, rest)) {
      node = const_cast<Value*>(child);
      continue;
    }
    if (!node->is(Value::Kind::dict) && !node->is(Value::Kind::none)) {
      fail(ErrorCode::invalid_argument, "cannot set ", path_label(path), ": ", kind_name(node->kind()),
           " is in the way");
    }
    const std::string_view name = rest.substr(0, rest.find('/'));
    node = &(*node)[name];
    rest.remove_prefix(std::min(rest.size(), name.size() + 1));
  }
  return *node;
}

}  // namespace ckptd
