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

// Whether it says that the disk, or the user's quota on it, has run out of bytes or inodes.
bool is_out_of_space(const SystemError& error);

// What to do about that errno, as sentences to append to a message. It may be empty.
std::string cure_for(int number);
// For a process whose limits are not those of the user's shell: how to give it others. `advice` is a literal.
void set_advice_on_limits(const char* advice);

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
