#include "daemon/server/acceptor.hpp"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>

#include "common/os/system.hpp"

namespace ckptd {

Fd Acceptor::accept(int listener) {
  constexpr double kPatience_s = 5;
  const auto take = [listener] {
    return Fd(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  };
  if (!reserve_) reserve_.reset(::eventfd(0, EFD_CLOEXEC));
  Fd socket = take();
  if (socket || (errno != EMFILE && errno != ENFILE)) {
    short_since_s_.reset();
    return socket;
  }
  const double now_s = monotonic_seconds();
  if (!short_since_s_) short_since_s_ = now_s;
  if (now_s - *short_since_s_ < kPatience_s) return socket;
  reserve_.reset();
  return take();
}

}  // namespace ckptd
