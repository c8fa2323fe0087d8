#include "common/os/fail.hpp"

#include <sys/resource.h>

#include <atomic>
#include <system_error>

namespace ckptd {
namespace {

std::atomic<const char*> advice_on_limits = "Raise it";

// Empty when this process has no such limit.
std::string blame_limit(int resource, const char* subject, char option) {
  rlimit limit{};
  if (::getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return "";
  const bool is_count = resource == RLIMIT_NOFILE || resource == RLIMIT_NPROC;
  return cat(". The limit on ", subject, " (ulimit -", option, ") is ",
             is_count ? cat(limit.rlim_cur) : format_bytes(limit.rlim_cur), ". ", advice_on_limits.load());
}

}  // namespace

std::string cure_for(int number) {
  switch (number) {
    case ENOSPC:
    case EDQUOT:
      return ". Free some space, or keep fewer checkpoints";
    case EACCES:
    case EROFS:
      return ". Check its owner, permissions and mount, or choose another directory";
    case EMFILE:
      return blame_limit(RLIMIT_NOFILE, "open files", 'n');
    case EFBIG:
      return blame_limit(RLIMIT_FSIZE, "a file's size", 'f');
    case ENOMEM:
    case EAGAIN: {  // from starting a thread, which needs both a stack and a place among the processes
      std::string cure = blame_limit(RLIMIT_AS, "address space", 'v');
      if (cure.empty()) cure = blame_limit(RLIMIT_DATA, "data", 'd');
      if (cure.empty() && number == EAGAIN) cure = blame_limit(RLIMIT_NPROC, "processes", 'u');
      return cure;
    }
    default:
      return "";
  }
}

void set_advice_on_limits(const char* advice) { advice_on_limits = advice; }

bool is_out_of_space(const SystemError& error) {
  return error.number() == ENOSPC || error.number() == EDQUOT;
}

SystemError::SystemError(int number, const std::string& action)
    : Error(number == ENOMEM ? ErrorCode::out_of_memory : ErrorCode::io,
            cat(action, ": ", std::generic_category().message(number), cure_for(number))),
      number_(number) {}

StateMismatch::StateMismatch(std::vector<std::string> differences)
    : Error(ErrorCode::mismatch, cat("the checkpoint does not fit the state, and nothing was changed:\n  ",
                                     join(differences, "\n  "),
                                     "\nTurn `strict` off to load the rest, or choose a part with `keys`.")),
      differences_(std::move(differences)) {}

void throw_error(ErrorCode code, const std::string& message) {
  if (code == ErrorCode::corrupt) throw CorruptCheckpoint(message);
  throw Error(code, message);
}

}  // namespace ckptd
