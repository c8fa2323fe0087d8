#include "ckptd/value.hpp"

#include "common/os/fail.hpp"
#include "common/state/tree.hpp"

namespace ckptd {
namespace {

template <Value::Kind kKind, class Variant>
auto& checked(Variant& data) {
  auto* held = std::get_if<static_cast<std::size_t>(kKind)>(&data);
  if (held == nullptr) {
    fail(ErrorCode::invalid_argument, "expected ", kind_name(kKind), " but found ",
         kind_name(static_cast<Value::Kind>(data.index())));
  }
  return *held;
}

}  // namespace

Value::Value() = default;
Value::Value(bool value) : data_(value) {}
Value::Value(std::in_place_t /*unused*/, bool overflowed, std::int64_t value) : data_(value) {
  if (overflowed) {
    fail(ErrorCode::invalid_argument, static_cast<std::uint64_t>(value),
         " does not fit a signed 64-bit integer: store it as bytes or in a uint64 tensor");
  }
}
Value::Value(double value) : data_(value) {}
Value::Value(const char* value) : data_(std::string(value)) {}
Value::Value(std::string_view value) : data_(std::string(value)) {}
Value::Value(std::string value) : data_(std::move(value)) {}
Value::Value(Bytes value) : data_(std::move(value)) {}
Value::Value(List value) : data_(std::move(value)) {}
Value::Value(Dict value) : data_(std::move(value)) {}
Value::Value(Tensor value) : data_(std::make_shared<const Tensor>(std::move(value))) {}
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value::~Value() = default;

// Both go through a temporary, so that a node can take the value of its own child.
Value& Value::operator=(const Value& other) {
  if (this != &other) *this = Value(other);
  return *this;
}

Value& Value::operator=(Value&& other) noexcept {
  Value taken(std::move(other));
  data_ = std::move(taken.data_);
  per_rank_ = taken.per_rank_;
  replicated_ = taken.replicated_;
  tag_ = std::move(taken.tag_);
  return *this;
}

bool Value::as_bool() const { return checked<Kind::boolean>(data_); }
std::int64_t Value::as_int() const { return checked<Kind::integer>(data_); }
double Value::as_real() const {
  return is(Kind::integer) ? static_cast<double>(as_int()) : checked<Kind::real>(data_);
}
const std::string& Value::as_string() const { return checked<Kind::string>(data_); }
const Bytes& Value::as_bytes() const { return checked<Kind::bytes>(data_); }
const List& Value::as_list() const { return checked<Kind::list>(data_); }
const Dict& Value::as_dict() const { return checked<Kind::dict>(data_); }
const Tensor& Value::as_tensor() const { return *checked<Kind::tensor>(data_); }
Bytes& Value::as_bytes() { return checked<Kind::bytes>(data_); }
List& Value::as_list() { return checked<Kind::list>(data_); }
Dict& Value::as_dict() { return checked<Kind::dict>(data_); }

const Value* Value::find(std::string_view key) const {
  if (!is(Kind::dict)) return nullptr;
  for (const auto& [name, value] : as_dict()) {
    if (name.is(Kind::string) && name.as_string() == key) return &value;
  }
  return nullptr;
}

const Value& Value::at(std::string_view key) const {
  const Value* value = find(key);
  if (value == nullptr) fail(ErrorCode::not_found, "there is no key ", in_quotes(key));
  return *value;
}

Value& Value::operator[](std::string_view key) {
  if (is(Kind::none)) data_ = Dict{};
  if (const Value* value = find(key)) return const_cast<Value&>(*value);
  return as_dict().emplace_back(key, Value()).second;
}

}  // namespace ckptd
