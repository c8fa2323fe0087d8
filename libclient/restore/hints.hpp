#pragma once

// What the target of a restore can tell the planner beyond its own structure. No file holds any of this.

#include <functional>

#include "common/state/tree.hpp"

namespace ckptd {

using Callback = std::function<Value(const Value&)>;

// A Value has no kind for a function, so an empty tensor owns it.
inline Value callback_node(Callback callback) {
  Tensor carrier = Tensor::view(nullptr, DType::uint8, {0});
  carrier.owner = std::make_shared<Callback>(std::move(callback));
  return tagged(tags::kCallback, std::move(carrier));
}

inline const Callback& callback_of(const Value& node) {
  return *static_cast<const Callback*>(node.as_tensor().owner.get());
}

inline bool is_hint(const Value& key) { return key.tag() == tags::kHint; }

// A dict of the target may end with one entry that is no part of the state. Null unless it has this name.
inline const Value* find_hint(const Value& into, std::string_view name) {
  if (!into.is(Value::Kind::dict) || into.as_dict().empty()) return nullptr;
  const auto& [key, value] = into.as_dict().back();
  return is_hint(key) && key.as_string() == name ? &value : nullptr;
}

}  // namespace ckptd
