#include "common/ipc/socket.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <filesystem>

#include "common/os/fail.hpp"
#include "common/os/process.hpp"

namespace ckptd {
namespace {

std::string parent_of(const std::string& path) {
  const std::string parent = std::filesystem::path(path).parent_path();
  return parent.empty() ? "." : parent;
}

// A socket address holds 107 bytes. A longer path goes through a descriptor of its directory.
class Address {
 public:
  explicit Address(std::string path) {
    if (path.size() >= sizeof address_.sun_path) {
      directory_.reset(::open(parent_of(path).c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
      path = cat("/proc/self/fd/", directory_.get(), "/", std::filesystem::path(path).filename().string());
    }
    if (path.size() >= sizeof address_.sun_path) {
      fail(ErrorCode::invalid_argument,
           "the socket's file name is too long. Set CKPTD_SOCKET to a shorter one");
    }
    address_.sun_family = AF_UNIX;
    path.copy(address_.sun_path, path.size());
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }

 private:
  sockaddr_un address_{};
  Fd directory_;
};

Fd new_socket() {
  Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) fail_errno("cannot create a socket");
  return socket;
}

bool is_own_socket(const std::string& path) {
  struct stat info {};
  return ::stat(path.c_str(), &info) == 0 && S_ISSOCK(info.st_mode) && info.st_uid == ::geteuid();
}

// ckptd@USER.socket bears the user's name, which may be unknown here, so it is found by its owner.
std::string systemd_socket() {
  std::error_code missing;
  std::string found;
  for (const auto& entry : std::filesystem::directory_iterator("/run/ckptd", missing)) {
    if (is_own_socket(entry.path())) found = std::max(found, entry.path().string());
  }
  if (!found.empty()) return found;
  const std::string of_user_manager = cat("/run/user/", ::geteuid(), "/ckptd.sock");
  return is_own_socket(of_user_manager) ? of_user_manager : "";
}

std::string slurm_job() {
  std::string job = environment("SLURM_JOB_ID");
  std::erase_if(job, [](char c) { return c < '0' || c > '9'; });
  return job;
}

}  // namespace

std::string daemon_socket_path() {
  if (std::string chosen = environment("CKPTD_SOCKET"); !chosen.empty()) return chosen;
  if (std::string managed = systemd_socket(); !managed.empty()) return managed;
  // A daemon that starts on demand dies with its container or job, so each of those gets its own socket.
  const std::string job = slurm_job();
  const char* scratch =
      ::access("/tmp", W_OK | X_OK) == 0 ? "/tmp" : "/dev/shm";  // the root may be read-only
  return cat(scratch, "/ckptd-", ::geteuid(), "/", ProcessId::self().pid_namespace, job.empty() ? "" : "-job",
             job, ".sock");
}

std::string enclosing_job() {
  constexpr std::uint64_t kHostPidNamespace = 0xeffffffc;  // a constant of the kernel's
  if (const std::string job = slurm_job(); !job.empty()) return "Slurm job " + job;
  const std::uint64_t own = ProcessId::self().pid_namespace;
  const bool contained = (own != 0 && own != kHostPidNamespace) || ::access("/.dockerenv", F_OK) == 0 ||
                         ::access("/run/.containerenv", F_OK) == 0;
  return contained ? "its container" : "";
}

uid_t peer_uid(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) {
    fail_errno("cannot identify the other end of the socket");
  }
  return credentials.uid;
}

Fd connect_socket(const std::string& path) {
  Fd socket = new_socket();
  if (::connect(socket.get(), Address(path).get(), sizeof(sockaddr_un)) != 0) {
    if (errno == ENOENT || errno == ECONNREFUSED || errno == EAGAIN) return {};
    if (errno == EACCES) {
      fail(ErrorCode::daemon, "the socket ", in_quotes(path), " is closed to user ", ::geteuid(),
           ". Each user needs a daemon of their own: set CKPTD_SOCKET to a path of yours");
    }
    fail_errno("cannot connect to the daemon at ", in_quotes(path));
  }
  // The kernel names whoever began to listen, which for a socket that systemd made for this user is root.
  if (const uid_t uid = peer_uid(socket.get()); uid != ::geteuid() && !(uid == 0 && is_own_socket(path))) {
    fail(ErrorCode::daemon, "the daemon at ", in_quotes(path), " belongs to user ", uid, ", not to user ",
         ::geteuid(), ". Set CKPTD_SOCKET to a path of your own");
  }
  return socket;
}

void prepare_socket_directory(const std::string& path) {
  const std::string directory = parent_of(path);
  std::error_code ignored;
  std::filesystem::create_directories(parent_of(directory), ignored);
  struct stat info {};
  if ((::mkdir(directory.c_str(), 0700) != 0 && errno != EEXIST) || ::stat(directory.c_str(), &info) != 0) {
    fail_errno("cannot create the socket's directory ", in_quotes(directory));
  }
  if (info.st_uid != ::geteuid() && info.st_uid != 0) {
    fail(ErrorCode::daemon, "the socket's directory ", in_quotes(directory), " belongs to user ", info.st_uid,
         ". Set CKPTD_SOCKET to a path of your own");
  }
}

Fd listen_socket(const std::string& path) {
  // systemd listens without the daemon's lock.
  if (connect_socket(path)) fail(ErrorCode::busy, "another daemon serves ", in_quotes(path));
  if (is_own_socket(path)) ::unlink(path.c_str());
  Fd socket = new_socket();
  if (::fchmod(socket.get(), 0600) != 0 ||
      ::bind(socket.get(), Address(path).get(), sizeof(sockaddr_un)) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    fail_errno("cannot listen at ", in_quotes(path));
  }
  return socket;
}

}  // namespace ckptd
