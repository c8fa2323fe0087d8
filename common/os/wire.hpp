#pragma once

// The binary encoding of messages, slot descriptions and manifests. docs/format.md describes it.

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "common/os/fail.hpp"

// Lists the members of a struct in their encoded order.
#define CKPTD_FIELDS(...)                         \
  auto fields() { return std::tie(__VA_ARGS__); } \
  [[nodiscard]] auto fields() const { return std::tie(__VA_ARGS__); }

namespace ckptd {

static_assert(std::endian::native == std::endian::little, "the format stores memory as little-endian");

template <class T>
concept HasFields = requires(T& value) {
  value.fields();
};

class Encoder {
 public:
  template <class... T>
  void operator()(const T&... values) {
    (put(values), ...);
  }
  [[nodiscard]] std::size_t size() const { return out_.size(); }
  std::string take() { return std::move(out_); }

 private:
  template <std::unsigned_integral T>
  void put(T number) {
    std::uint64_t value = number;
    for (; value >= 0x80; value >>= 7) out_ += static_cast<char>(value | 0x80);
    out_ += static_cast<char>(value);
  }
  void put(std::int64_t value) {
    put((static_cast<std::uint64_t>(value) << 1) ^ static_cast<std::uint64_t>(value >> 63));
  }
  void put(double value) { put(std::bit_cast<std::array<char, 8>>(value)); }
  template <class T>
  requires std::is_enum_v<T>
  void put(T value) { put(static_cast<std::uint64_t>(value)); }
  void put(std::string_view text) {
    put(text.size());
    out_ += text;
  }
  template <std::size_t N>
  void put(const std::array<char, N>& bytes) {
    out_.append(bytes.data(), N);
  }
  template <class T>
  void put(const std::vector<T>& items) {
    put(items.size());
    for (const auto& item : items) put(item);
  }
  template <class T, class Less>
  void put(const std::map<std::string, T, Less>& items) {
    put(items.size());
    for (const auto& [key, item] : items) (*this)(key, item);
  }
  template <class T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }
  template <class... T>
  void put(const std::variant<T...>& value) {
    put(value.index());
    std::visit(*this, value);
  }
  template <HasFields T>
  void put(const T& value) {
    std::apply(*this, value.fields());
  }

  std::string out_;
};

// Throws CorruptCheckpoint on input that is cut short or out of range. Enums are the caller's to check.
class Decoder {
 public:
  explicit Decoder(std::string_view input) : in_(input) {}

  template <class... T>
  void operator()(T&... values) {
    (get(values), ...);
  }
  template <class T>
  T read() {
    T value{};
    get(value);
    return value;
  }
  std::string_view take(std::size_t size) {
    if (size > in_.size()) fail(ErrorCode::corrupt, "it ends too early");
    const std::string_view part = in_.substr(0, size);
    in_.remove_prefix(size);
    return part;
  }
  // A number of items, each of which takes at least a byte.
  std::size_t count() {
    const auto count = read<std::uint64_t>();
    if (count > in_.size()) fail(ErrorCode::corrupt, "it counts more items than it holds");
    return count;
  }
  [[nodiscard]] bool is_at_end() const { return in_.empty(); }
  void expect_end() const {
    if (!in_.empty()) fail(ErrorCode::corrupt, "it has bytes after its end");
  }

 private:
  template <std::unsigned_integral T>
  void get(T& number) {
    std::uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
      const auto byte = static_cast<unsigned char>(take(1)[0]);
      if (shift == 63 && byte > 1) fail(ErrorCode::corrupt, "a number in it overflows");
      value |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) break;
    }
    number = static_cast<T>(value);
    if (number != value) fail(ErrorCode::corrupt, "a number in it is out of range");
  }
  void get(std::int64_t& value) {
    const auto folded = read<std::uint64_t>();
    value = static_cast<std::int64_t>((folded >> 1) ^ (0 - (folded & 1)));
  }
  void get(double& value) { value = std::bit_cast<double>(read<std::array<char, 8>>()); }
  template <class T>
  requires std::is_enum_v<T>
  void get(T& value) { value = static_cast<T>(read<std::uint8_t>()); }
  void get(std::string_view& text) { text = take(count()); }
  void get(std::string& text) { text = take(count()); }
  template <std::size_t N>
  void get(std::array<char, N>& bytes) {
    std::memcpy(bytes.data(), take(N).data(), N);
  }
  template <class T>
  void get(std::vector<T>& items) {
    items.clear();
    for (std::size_t left = count(); left > 0; --left) items.push_back(read<T>());
  }
  template <class T, class Less>
  void get(std::map<std::string, T, Less>& items) {
    for (std::size_t left = count(); left > 0; --left) get(items[read<std::string>()]);
  }
  template <class T>
  void get(std::optional<T>& value) {
    if (read<bool>()) value = read<T>();
  }
  template <class... T>
  void get(std::variant<T...>& value) {
    const auto index = read<std::size_t>();
    std::size_t position = 0;
    const bool known = ((position++ == index && (value = read<T>(), true)) || ...);
    if (!known) fail(ErrorCode::corrupt, "it names the unknown kind ", index);
  }
  template <HasFields T>
  void get(T& value) {
    std::apply(*this, value.fields());
  }

  std::string_view in_;
};

template <class T>
std::string encode(const T& value) {
  Encoder encoder;
  encoder(value);
  return encoder.take();
}

template <class T>
T decode(std::string_view input) {
  Decoder decoder(input);
  T value = decoder.read<T>();
  decoder.expect_end();
  return value;
}

}  // namespace ckptd
