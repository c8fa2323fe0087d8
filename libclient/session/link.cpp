#include "libclient/session/link.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>

#include "common/ipc/socket.hpp"
#include "common/os/system.hpp"

namespace ckptd {
namespace {

void pause_ms(int milliseconds) { ::poll(nullptr, 0, milliseconds); }

// The daemon that was installed with this library is the one sure to speak its protocol.
std::string find_program() {
  Dl_info self{};
  if (::dladdr(reinterpret_cast<void*>(&find_program), &self) != 0 && self.dli_fname != nullptr) {
    std::error_code ignored;
    const auto directory = std::filesystem::canonical(self.dli_fname, ignored).parent_path();
    for (const char* relative : {"../bin/ckptd", "../../bin/ckptd"}) {
      if (!directory.empty() && ::access((directory / relative).c_str(), X_OK) == 0)
        return directory / relative;
    }
  }
  return "ckptd";
}

pid_t spawn(const std::string& program, const std::string& socket_path, int output) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  const std::array<const char*, 5> arguments{program.c_str(), "--on-demand", "--socket", socket_path.c_str(),
                                             nullptr};
  pid_t child = 0;
  const int error = ::posix_spawnp(&child, program.c_str(), &actions, &attributes,
                                   const_cast<char* const*>(arguments.data()), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    fail(ErrorCode::daemon,
         SystemError(error, cat("no daemon listens at ", in_quotes(socket_path), ", and ", in_quotes(program),
                                " cannot be started"))
             .what(),
         ". Put ckptd on the PATH, or start it yourself");
  }
  return child;
}

// The program exits once its detached child listens, or at once if another daemon has the socket.
void start_daemon(const std::string& program, const std::string& socket_path, Deadline& deadline) {
  const Fd output(::memfd_create("ckptd-output", MFD_CLOEXEC));
  if (!output) fail_errno("cannot start the daemon");
  const pid_t child = spawn(program.empty() ? find_program() : program, socket_path, output.get());
  int status = 0;
  while (::waitpid(child, &status, WNOHANG) == 0) {
    pause_ms(1);
    deadline.check(0, "the daemon to start");
  }
  if (status == 0) return;
  std::array<char, 4096> said{};
  const ssize_t size = ::pread(output.get(), said.data(), said.size(), 0);
  fail(ErrorCode::daemon, "the daemon did not start: ",
       size > 0 ? std::string(said.data(), size - 1) : cat("its wait status was ", status));
}

}  // namespace

std::optional<Link> Link::connect(const std::string& socket_path) {
  Fd socket = connect_socket(socket_path);
  return socket ? std::optional(Link(std::move(socket))) : std::nullopt;
}

Link Link::connect_or_start(const std::string& socket_path, const std::string& program, Deadline& deadline) {
  for (int tries = 0;; ++tries) {
    if (auto link = connect(socket_path)) return std::move(*link);
    if (tries > 0) pause_ms(50);  // another daemon is on its way in or out
    deadline.check(0, cat("a daemon at ", in_quotes(socket_path)));
    start_daemon(program, socket_path, deadline);
  }
}

protocol::Message Link::call(protocol::Body body, std::vector<Fd> fds, const std::function<void()>& waiting) {
  channel_.enqueue({1, std::move(body), std::move(fds)});
  while (true) {
    try {
      channel_.flush();
    } catch (const Disconnected&) {
      pause_ms(1);  // the daemon's reason may still be there to read
    }
    while (auto message = channel_.receive()) {
      if (const auto* failure = std::get_if<protocol::Failure>(&message->body))
        throw_error(failure->code, failure->message);
      if (message->request != 0) return std::move(*message);
      ++events_;
    }
    pollfd entry{fd(), static_cast<short>(channel_.has_backlog() ? POLLIN | POLLOUT : POLLIN), 0};
    if (::poll(&entry, 1, 50) <= 0) waiting();
  }
}

}  // namespace ckptd
