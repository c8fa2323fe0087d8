#pragma once

// Paths in a state tree, and the tags that C++ and Python both understand.

#include <functional>
#include <string>
#include <string_view>

#include "ckptd/value.hpp"

namespace ckptd {

namespace tags {
inline constexpr std::string_view kGraph = "graph";
inline constexpr std::string_view kOpaque =
    "value:";  // starts the tag of what is replaced whole, never filled
inline constexpr std::string_view kGenerator = "generator";
inline constexpr std::string_view kOptimizer = "optimizer:";  // followed by the optimizer's type
inline constexpr std::string_view kEngine = "deepspeed";      // what an engine holds besides its model

inline constexpr std::string_view kShards = "shards";  // a list of one rank's boxes of one tensor
// These occur only during a restore, never in a file.
inline constexpr std::string_view kLike = "ckptd.like";  // boxes, for the tensors of that full shape in here
inline constexpr std::string_view kOpen = "ckptd.open";  // the checkpoint decides the structure
inline constexpr std::string_view kExact = "ckptd.exact";  // keys or length must match
inline constexpr std::string_view kHint = "ckptd.hint";    // these two: see libclient/restore/hints.hpp
inline constexpr std::string_view kCallback = "ckptd.callback";
inline constexpr std::string_view kSkipped = "ckptd.skipped";  // was not loaded
}  // namespace tags

std::string_view kind_name(Value::Kind kind);

inline bool is_container(const Value& value) {
  return value.is(Value::Kind::list) || value.is(Value::Kind::dict);
}

// The node itself if it is a tensor, its items if it is a list of shards, and otherwise nothing.
std::span<const Value> tensor_pieces(const Value& node);

inline Value tagged(std::string_view tag, Value value) {
  value.set_tag(std::string(tag));
  return value;
}

inline std::string_view as_text(const Bytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline Bytes to_bytes(std::string_view text) {
  const auto* begin = reinterpret_cast<const std::byte*>(text.data());
  return {begin, begin + text.size()};
}

// A scalar or a key as it appears in paths and listings.
std::string value_text(const Value& value);

// Adds one component to a path such as "model/fc.weight" for as long as it lives.
class PathScope {
 public:
  PathScope(std::string& path, const Value& key);
  PathScope(const PathScope&) = delete;
  PathScope& operator=(const PathScope&) = delete;
  ~PathScope() { path_.resize(length_); }

 private:
  std::string& path_;
  std::size_t length_;
};

// A path for a message.
std::string path_label(std::string_view path);

// Calls `visit(path, node)` on every node, parents first. It returns whether to go on into the node's
// children.
void walk_tree(const Value& root, const std::function<bool(const std::string&, const Value&)>& visit);

}  // namespace ckptd
