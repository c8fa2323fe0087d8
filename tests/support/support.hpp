#pragma once

#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <random>
#include <string>

#include "ckptd/error.hpp"
#include "ckptd/value.hpp"

namespace ckptd::test {

using Random = std::mt19937_64;

class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::filesystem::path root;
};

// The real daemon, on a socket that only this test knows. `run` is a directory that does not exist yet.
class Daemon : public TempDir {
 public:
  explicit Daemon(std::string_view config = "");
  ~Daemon();
  // Loses the rings. No run may be open.
  void restart();

  const std::filesystem::path run = root / "run";

 private:
  void start();
  void kill() const;

  pid_t pid_ = 0;
};

struct Thrown {
  std::optional<ErrorCode> code;  // empty when nothing was thrown
  std::string message;
};
Thrown thrown_by(const std::function<void()>& action);

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

// Equal for two trees exactly when their structure, tags, scalars and tensor bits are.
std::string dump(const Value& value);

Bytes random_bytes(Random& random, std::size_t size);
Tensor random_tensor(Random& random, DType dtype, Shape shape);
// Like trained weights: the exponents compress and the mantissas do not.
Tensor random_weights(Random& random, std::int64_t count);
inline std::span<std::byte> bytes_of(const Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data), tensor.size_bytes()};
}

void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace ckptd::test

// The expression must throw an Error that has this code and mentions `text`.
#define CHECK_FAILS(expression, error_code, text)                                                        \
  do {                                                                                                   \
    const auto thrown = ckptd::test::thrown_by([&] { static_cast<void>(expression); });                  \
    INFO(#expression " said: " << thrown.message);                                                       \
    CHECK((thrown.code == ckptd::ErrorCode::error_code && ckptd::test::contains(thrown.message, text))); \
  } while (false)
