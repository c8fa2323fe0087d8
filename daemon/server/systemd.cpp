#include "daemon/server/systemd.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "common/os/fail.hpp"
#include "common/os/system.hpp"

namespace ckptd::systemd {
namespace {

constexpr std::uint64_t kExtension_us = 120'000'000;  // as the units' TimeoutStopSec

void take_listener(Fd fd, Inheritance& inheritance) {
  if (inheritance.listener || ::sd_is_socket_unix(fd.get(), SOCK_STREAM, 1, nullptr, 0) <= 0) {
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

}  // namespace

Inheritance inherit() {
  Inheritance inheritance;
  char** names = nullptr;
  const int count = ::sd_listen_fds_with_names(/*unset_environment=*/1, &names);
  if (count < 0) throw SystemError(-count, "cannot take the descriptors that systemd passed");
  for (int i = 0; i < count; ++i) {
    Fd fd(SD_LISTEN_FDS_START + i);
    const std::string name = names[i];
    std::free(names[i]);
    if (::sd_is_socket(fd.get(), AF_UNSPEC, 0, -1) > 0) {
      take_listener(std::move(fd), inheritance);
    } else {
      inheritance.stored[name] = std::move(fd);
    }
  }
  std::free(static_cast<void*>(names));
  if (std::uint64_t period_us = 0; ::sd_watchdog_enabled(/*unset_environment=*/1, &period_us) > 0)
    inheritance.watchdog_s = 1e-6 * static_cast<double>(period_us);
  if (!environment("NOTIFY_SOCKET").empty())
    inheritance.store_capacity = std::strtoull(environment("FDSTORE").c_str(), nullptr, 10);
  return inheritance;
}

void disown() {
  for (const char* name : {"NOTIFY_SOCKET", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES", "WATCHDOG_USEC"})
    ::unsetenv(name);
}

void notify(const std::string& assignments) { ::sd_notify(0, assignments.c_str()); }

// Without FDPOLL=0, the manager would drop a pidfd once its process is gone.
bool store(const std::string& name, int fd) {
  return ::sd_pid_notify_with_fds(0, 0, cat("FDSTORE=1\nFDPOLL=0\nFDNAME=", name).c_str(), &fd, 1) > 0;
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
