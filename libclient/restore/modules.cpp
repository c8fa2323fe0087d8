#include "libclient/restore/modules.hpp"

#include <unordered_map>
#include <unordered_set>

#include "common/state/boxes.hpp"
#include "common/state/dtype.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/restore/hints.hpp"

namespace ckptd {
namespace {

Value outline_of(const Value& node) {
  const auto pieces = tensor_pieces(node);
  if (pieces.empty() || placeholder_of(pieces[0].as_tensor()).is_bytes) return {};
  const Tensor& tensor = pieces[0].as_tensor();
  const Shape& shape = full_shape_of(tensor);
  return List{std::string(dtype_name(tensor.dtype)), List(shape.begin(), shape.end())};
}

}  // namespace

Accepted ask_module(Value& saved, const Value& into) {
  Dict outline;
  for (const auto& [key, child] : saved.as_dict()) {
    if (key.is(Value::Kind::string)) outline.emplace_back(key.as_string(), outline_of(child));
  }
  const Value answer = callback_of(*find_hint(into, kModuleHint))(List{saved.tag(), std::move(outline)});

  std::unordered_map<std::string_view, const Value*> new_names;
  for (const auto& [from, to] : answer.as_list().at(0).as_dict()) new_names.emplace(from.as_string(), &to);
  Accepted accepted;
  for (const Value& key : answer.as_list().at(1).as_list()) accepted.keys.push_back(key.as_string());
  const std::unordered_set<std::string_view> keys(accepted.keys.begin(), accepted.keys.end());

  for (const auto& entry : into.as_dict()) {
    if (!entry.first.is(Value::Kind::string) || !keys.contains(entry.first.as_string()))
      accepted.entries.push_back(entry);
  }
  for (auto& [key, child] : saved.as_dict()) {
    if (!key.is(Value::Kind::string)) continue;
    if (const auto found = new_names.find(key.as_string()); found != new_names.end()) key = *found->second;
    if (keys.contains(key.as_string())) accepted.entries.emplace_back(key, tagged(tags::kOpen, {}));
  }
  return accepted;
}

}  // namespace ckptd
