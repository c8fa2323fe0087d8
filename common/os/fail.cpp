#include "common/os/fail.hpp"

#include <system_error>

namespace ckptd {
namespace {

const char* cure_for(int number) {
  switch (number) {
    case ENOSPC:
    case EDQUOT:
      return ". Free some space, or keep fewer checkpoints";
    case EACCES:
    case EROFS:
      return ". Check its owner, permissions and mount, or choose another directory";
    case EMFILE:
      return ". Raise the limit on open files (ulimit -n)";
    default:
      return "";
  }
}

}  // namespace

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
