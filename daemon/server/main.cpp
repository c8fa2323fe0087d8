#include <fcntl.h>
#include <getopt.h>
#include <malloc.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <variant>

#include "common/ipc/socket.hpp"
#include "common/os/system.hpp"
#include "daemon/core/base/log.hpp"
#include "daemon/server/inherited.hpp"
#include "daemon/server/server.hpp"

namespace ckptd {
namespace {

// Under socket activation the trainers are told of a bad file, since they may not be able to read the
// journal. Exiting would only start the daemon again, and serving under other settings could delete
// checkpoints.
Config await_config(const std::string& file, const systemd::Inheritance& inheritance) {
  systemd::Heartbeat heartbeat(inheritance.watchdog_s);
  pollfd entry{inheritance.listener.get(), POLLIN, 0};
  for (std::string last;; ::poll(&entry, 1, 500)) {
    try {
      return load_config(daemon_config_files(file));
    } catch (const Error& error) {
      const std::string why = cat("it waits for a valid config: ", error.what());
      if (std::exchange(last, why) != why) {
        log::error("the daemon cannot serve, as ", why);
        systemd::notify("READY=1");
      }
      heartbeat.beat(why, false, 0);
      if ((entry.revents & POLLIN) == 0) continue;
      if (const Fd socket{::accept4(entry.fd, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)})
        refuse_connection(socket, why);
    }
  }
}

// Held for life, so that two daemons never serve one socket. Empty when another has it.
Fd lock_socket(const std::string& socket_path) {
  Fd lock(::open(cat(socket_path, ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock) {
    const int number = errno;
    fail(ErrorCode::io, SystemError(number, "cannot create " + in_quotes(socket_path + ".lock")).what(),
         ". If the socket is systemd's, start its unit. Otherwise set CKPTD_SOCKET to a path of your own");
  }
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return {};
  return lock;
}

// Returns true in the child. The socket already listens when the parent exits.
bool detach(const std::string& log_path) {
  constexpr off_t kLongestLog = 16 << 20;
  struct stat info {};
  const int fresh = ::stat(log_path.c_str(), &info) == 0 && info.st_size > kLongestLog ? O_TRUNC : 0;
  const Fd log(::open(log_path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | fresh, 0600));
  if (!log) fail_errno("cannot open ", in_quotes(log_path));
  const pid_t child = ::fork();
  if (child < 0) fail_errno("cannot fork");
  if (child > 0) return false;
  const Fd null(::open("/dev/null", O_RDONLY));
  if (::setsid() < 0 || ::chdir("/") != 0 || ::dup2(null.get(), STDIN_FILENO) < 0 ||
      ::dup2(log.get(), STDOUT_FILENO) < 0 || ::dup2(log.get(), STDERR_FILENO) < 0) {
    fail_errno("cannot detach");
  }
  return true;
}

void prepare_process() {
  ::umask(0);  // each run's files follow its trainer's
  // Slurm sends a job's advance signal, often SIGUSR1, to every step.
  for (const int ignored : {SIGPIPE, SIGXFSZ, SIGUSR1, SIGUSR2}) std::signal(ignored, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);  // if a trainer ignored it, no command's status could be had
  log::start();
  ::mallopt(M_ARENA_MAX, 4);  // short-lived threads would each leave one behind
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
}

constexpr const char* kHelp =
    R"(The checkpoint daemon. It keeps trainers' snapshots in memory and writes them to disk.
Usage: ckptd [OPTIONS]

  --socket PATH   Where to listen (default: CKPTD_SOCKET, or where clients look)
  --config FILE   A TOML file (default: CKPTD_CONFIG, or the system's and then the user's)
  --on-demand     Detach, log to SOCKET.log and exit when idle, as when a client starts it
  --version       Print the version
  -h, --help      Print this
)";

struct Arguments {
  std::string socket = daemon_socket_path();
  std::string config_file = environment("CKPTD_CONFIG");
  bool on_demand = false;
};

// Gives the exit status if there is nothing to serve. CLI11 would add a twentieth to an install's build time.
std::variant<Arguments, int> parse_arguments(int argc, char** argv) {
  static constexpr std::array<option, 6> kOptions{{{"socket", required_argument, nullptr, 's'},
                                                   {"config", required_argument, nullptr, 'c'},
                                                   {"on-demand", no_argument, nullptr, 'd'},
                                                   {"version", no_argument, nullptr, 'v'},
                                                   {"help", no_argument, nullptr, 'h'},
                                                   {}}};
  Arguments arguments;
  for (int found = 0; (found = ::getopt_long(argc, argv, "h", kOptions.data(), nullptr)) != -1;) {
    switch (found) {
      case 's':
        arguments.socket = optarg;
        break;
      case 'c':
        arguments.config_file = optarg;
        break;
      case 'd':
        arguments.on_demand = true;
        break;
      case 'v':
        std::cout << CKPTD_VERSION "\n";
        return 0;
      case 'h':
        std::cout << kHelp;
        return 0;
      default:
        std::cerr << "See `ckptd --help`\n";
        return 2;
    }
  }
  if (optind == argc) return arguments;
  std::cerr << "ckptd: " << in_quotes(argv[optind]) << " is not an option. See `ckptd --help`\n";
  return 2;
}

int run(int argc, char** argv) {
  auto parsed = parse_arguments(argc, argv);
  if (const int* exit_status = std::get_if<int>(&parsed)) return *exit_status;
  auto& [socket, config_file, on_demand] = std::get<Arguments>(parsed);

  if (!config_file.empty()) config_file = std::filesystem::absolute(config_file);
  std::signal(SIGHUP, SIG_IGN);  // until the server takes it for a reload
  if (on_demand) systemd::disown();
  on_demand ? shed_inheritance() : set_advice_on_limits("Start the daemon with a higher one");
  systemd::Inheritance inheritance = systemd::inherit();
  if (inheritance.listener) {
    prepare_process();
    const Config config = await_config(config_file, inheritance);
    const ServerOptions options{inheritance.socket_path, config_file, false, true};
    return serve(std::move(inheritance), config, options);
  }

  const Config config = load_config(daemon_config_files(config_file));
  socket = std::filesystem::absolute(socket);
  prepare_socket_directory(socket);
  const Fd lock = lock_socket(socket);
  if (!lock && on_demand) return 0;
  if (!lock) fail(ErrorCode::busy, "another daemon serves ", in_quotes(socket));
  inheritance.listener = listen_socket(socket);
  if (on_demand && !detach(socket + ".log")) return 0;
  prepare_process();
  return serve(std::move(inheritance), config, {socket, config_file, on_demand});
}

}  // namespace
}  // namespace ckptd

int main(int argc, char** argv) {
  try {
    return ckptd::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "ckptd: " << error.what() << '\n';
    return 1;
  }
}
