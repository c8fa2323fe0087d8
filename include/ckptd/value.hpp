#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ckptd/export.h"
#include "ckptd/tensor.hpp"

namespace ckptd {

class Value;
using Bytes = std::vector<std::byte>;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;  // keeps its order; keys hold no tensors

// A node of the state tree. The `as_` accessors throw Error when the node is of another kind.
class CKPTD_API Value {
 public:
  enum class Kind : std::uint8_t { none, boolean, integer, real, string, bytes, list, dict, tensor };

  Value();
  Value(bool value);
  template <std::integral T>
  Value(T value)
      : Value(std::in_place, std::cmp_greater(value, INT64_MAX), static_cast<std::int64_t>(value)) {}
  Value(double value);
  Value(const char* value);
  Value(std::string_view value);
  Value(std::string value);
  Value(Bytes value);
  Value(List value);
  Value(Dict value);
  Value(Tensor value);
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  [[nodiscard]] Kind kind() const noexcept { return static_cast<Kind>(data_.index()); }
  [[nodiscard]] bool is(Kind other) const noexcept { return kind() == other; }

  [[nodiscard]] bool as_bool() const;
  [[nodiscard]] std::int64_t as_int() const;
  [[nodiscard]] double as_real() const;  // also accepts an integer
  [[nodiscard]] const std::string& as_string() const;
  [[nodiscard]] const Bytes& as_bytes() const;
  [[nodiscard]] const List& as_list() const;
  [[nodiscard]] const Dict& as_dict() const;
  [[nodiscard]] const Tensor& as_tensor() const;
  Bytes& as_bytes();
  List& as_list();
  Dict& as_dict();

  // Look-ups by string key take time in proportion to the dict's size.
  [[nodiscard]] const Value* find(std::string_view key) const;  // null when absent or not a dict
  [[nodiscard]] const Value& at(std::string_view key) const;
  Value& operator[](std::string_view key);  // inserts; turns none into a dict

  // What the writer's language calls this node, such as "tuple". See docs/format.md.
  [[nodiscard]] const std::string& tag() const noexcept { return tag_; }
  void set_tag(std::string tag) { tag_ = std::move(tag); }

  // See `per_rank`.
  [[nodiscard]] bool is_per_rank() const noexcept { return per_rank_; }
  void set_per_rank(bool per_rank) noexcept { per_rank_ = per_rank; }
  // See `replicated`.
  [[nodiscard]] bool is_replicated() const noexcept { return replicated_; }
  void set_replicated(bool replicated) noexcept { replicated_ = replicated; }

 private:
  Value(std::in_place_t, bool overflowed, std::int64_t value);

  std::variant<std::monostate, bool, std::int64_t, double, std::string, Bytes, List, Dict,
               std::shared_ptr<const Tensor>>
      data_;
  std::string tag_;
  bool per_rank_ = false;
  bool replicated_ = false;
};

}  // namespace ckptd
