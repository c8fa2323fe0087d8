#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "ckptd/export.h"

namespace ckptd {

enum class ErrorCode {
  invalid_argument = 1,  // a bad value, configuration or order of calls
  not_found = 2,         // no such run, checkpoint or key
  corrupt = 3,           // stored bytes fail their checks
  mismatch = 4,          // the checkpoint does not fit the state that it should fill
  busy = 5,              // another job holds the run
  out_of_memory = 6,     // the ring does not fit the budget or the machine
  io = 7,                // the disk, the kernel or the GPU driver refused
  timeout = 8,           // a deadline passed
  daemon = 9,            // the daemon cannot be started, reached or understood
};

// The base of every exception that ckptd throws.
class CKPTD_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

class CKPTD_API CorruptCheckpoint : public Error {
 public:
  explicit CorruptCheckpoint(const std::string& message) : Error(ErrorCode::corrupt, message) {}
};

// Thrown by a strict restore before it has changed anything.
class CKPTD_API StateMismatch : public Error {
 public:
  explicit StateMismatch(std::vector<std::string> differences);
  [[nodiscard]] const std::vector<std::string>& differences() const noexcept { return differences_; }

 private:
  std::vector<std::string> differences_;
};

}  // namespace ckptd
