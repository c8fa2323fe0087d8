// The protocols are those of sd_listen_fds(3) and sd_notify(3), which systemd keeps stable. Speaking them
// here spares every wheel a copy of libsystemd and of the libraries that it needs.

#include "daemon/server/systemd.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "common/os/fail.hpp"
#include "common/os/system.hpp"

namespace ckptd::systemd {
namespace {

constexpr std::uint64_t kExtension_us = 120'000'000;  // as the units' TimeoutStopSec
constexpr int kFirstPassedFd = 3;

std::uint64_t number_from_manager(const char* variable) {
  return std::strtoull(environment(variable).c_str(), nullptr, 10);
}

// -1 if it is no socket.
int socket_option(const Fd& fd, int option) {
  int value = 0;
  socklen_t size = sizeof value;
  return ::getsockopt(fd.get(), SOL_SOCKET, option, &value, &size) == 0 ? value : -1;
}

void take_listener(Fd fd, Inheritance& inheritance) {
  if (inheritance.listener || socket_option(fd, SO_DOMAIN) != AF_UNIX ||
      socket_option(fd, SO_TYPE) != SOCK_STREAM || socket_option(fd, SO_ACCEPTCONN) != 1) {
    fail(ErrorCode::invalid_argument,
         "systemd passed a socket that the daemon cannot serve. Give its unit one ListenStream= with a path");
  }
  sockaddr_un address{};
  socklen_t size = sizeof address;
  // Listening again puts this process, in place of the manager, into the credentials that clients see.
  if (::getsockname(fd.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      ::fcntl(fd.get(), F_SETFL, O_NONBLOCK) != 0 || ::listen(fd.get(), SOMAXCONN) != 0) {
    fail_errno("cannot use the socket that systemd passed");
  }
  inheritance.socket_path.assign(address.sun_path, ::strnlen(address.sun_path, sizeof address.sun_path));
  inheritance.listener = std::move(fd);
}

void take_descriptors(Inheritance& inheritance) {
  const std::uint64_t count = number_from_manager("LISTEN_FDS");
  std::istringstream names(environment("LISTEN_FDNAMES"));
  for (std::uint64_t i = 0; i < count; ++i) {
    Fd fd(kFirstPassedFd + static_cast<int>(i));
    if (::fcntl(fd.get(), F_SETFD, FD_CLOEXEC) != 0)
      fail_errno("cannot take the descriptors that systemd passed");
    std::string name;
    std::getline(names, name, ':');
    if (socket_option(fd, SO_TYPE) >= 0) {
      take_listener(std::move(fd), inheritance);
    } else {
      inheritance.stored[name] = std::move(fd);
    }
  }
}

// So that the daemon's children do not take these for their own.
void forget_inheritance() {
  for (const char* name : {"LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES", "WATCHDOG_PID", "WATCHDOG_USEC"})
    ::unsetenv(name);
}

// One datagram, which carries `fd` unless that is negative. It waits while the manager's queue is full.
bool send_to_manager(std::string text, int fd) {
  const std::string path = environment("NOTIFY_SOCKET");
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() > sizeof address.sun_path) return false;
  path.copy(address.sun_path, path.size());
  if (path[0] == '@') address.sun_path[0] = 0;  // a name in the abstract namespace

  iovec content{text.data(), text.size()};
  msghdr message{.msg_name = &address,
                 .msg_namelen = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size()),
                 .msg_iov = &content,
                 .msg_iovlen = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof fd)> rights{};
  if (fd >= 0) {
    message.msg_control = rights.data();
    message.msg_controllen = rights.size();
    auto* header = reinterpret_cast<cmsghdr*>(rights.data());
    *header = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  }
  const Fd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return socket && TEMP_FAILURE_RETRY(::sendmsg(socket.get(), &message, MSG_NOSIGNAL)) >= 0;
}

}  // namespace

Inheritance inherit() {
  Inheritance inheritance;
  const std::string own_pid = cat(::getpid()), watched_pid = environment("WATCHDOG_PID");
  if (environment("LISTEN_PID") == own_pid) take_descriptors(inheritance);
  if (watched_pid.empty() || watched_pid == own_pid)
    inheritance.watchdog_s = 1e-6 * static_cast<double>(number_from_manager("WATCHDOG_USEC"));
  if (!environment("NOTIFY_SOCKET").empty()) inheritance.store_capacity = number_from_manager("FDSTORE");
  forget_inheritance();
  return inheritance;
}

void disown() {
  forget_inheritance();
  ::unsetenv("NOTIFY_SOCKET");
}

void notify(const std::string& assignments) { send_to_manager(assignments, -1); }

// Without FDPOLL=0, the manager would drop a pidfd once its process is gone.
bool store(const std::string& name, int fd) {
  return send_to_manager("FDSTORE=1\nFDPOLL=0\nFDNAME=" + name, fd);
}

void unstore(const std::string& name) { notify("FDSTOREREMOVE=1\nFDNAME=" + name); }

Heartbeat::Heartbeat(double watchdog_s)
    : managed_(!environment("NOTIFY_SOCKET").empty()), watchdog_s_(watchdog_s) {}

bool Heartbeat::is_due() const {
  return managed_ &&
         monotonic_seconds() - beat_at_s_ >= (watchdog_s_ > 0 ? std::min(watchdog_s_ / 4, 1.0) : 1.0);
}

void Heartbeat::beat(const std::string& status, bool stopping, std::uint64_t progress) {
  constexpr std::size_t kLongestStatus = 400;  // the manager drops a message over 4 KiB whole
  beat_at_s_ = monotonic_seconds();
  std::string message = watchdog_s_ > 0 ? "WATCHDOG=1\n" : "";
  if (std::exchange(status_, status) != status)
    message += cat("STATUS=", printable(cut_text(status, kLongestStatus)), '\n');
  if (stopping && !std::exchange(stopping_, true)) message += "STOPPING=1\n";
  if (std::exchange(progress_, progress) != progress && stopping)
    message += cat("EXTEND_TIMEOUT_USEC=", kExtension_us, '\n');
  if (!message.empty()) notify(message);
}

}  // namespace ckptd::systemd
