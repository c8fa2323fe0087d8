#pragma once

#include <cerrno>
#include <string>

#include "ckptd/error.hpp"
#include "common/os/text.hpp"

namespace ckptd {

// An Error that remembers its errno.
class SystemError : public Error {
 public:
  SystemError(int number, const std::string& action);
  [[nodiscard]] int number() const noexcept { return number_; }

 private:
  int number_;
};

// Throws the class of Error that belongs to `code`.
[[noreturn]] void throw_error(ErrorCode code, const std::string& message);

template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw_error(code, cat(parts...));
}

template <class... Parts>
[[noreturn]] void fail_errno(const Parts&... action) {
  const int number = errno;
  throw SystemError(number, cat(action...));
}

}  // namespace ckptd
