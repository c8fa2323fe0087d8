#include "common/os/assert.hpp"

#include <cstdio>
#include <cstdlib>

#include "common/os/fail.hpp"

namespace ckptd {

void assertion_failed(const char* condition, const char* file, int line) {
  const std::string message = cat("this is a bug in ckptd: ", condition, " is false at ", file, ':', line);
  if (environment("CKPTD_ABORT_ON_ASSERT").empty()) throw_error(ErrorCode::daemon, message);
  std::fprintf(stderr, "%s\n", message.c_str());
  std::abort();
}

}  // namespace ckptd
