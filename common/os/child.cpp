#include "common/os/child.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "common/os/fail.hpp"

namespace ckptd {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::transform(words.begin(), words.end(), pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

// posix_spawn cannot set the umask, and fork would make pages copy-on-write under direct I/O. The caller has
// all signals blocked, so no handler runs in the child. Returns the child, or a negative errno.
[[gnu::noinline]] pid_t fork_and_execute(const Launch& launch, char* const* words, char* const* variables) {
  volatile int error = 0;
  const pid_t parent = ::getpid();
  const pid_t child = ::vfork();
  if (child == 0) {
    for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    ::umask(launch.umask);
    if ((!launch.dies_with_thread || (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == parent)) &&
        ::setpgid(0, 0) == 0 && ::fchdir(launch.directory) == 0 &&
        ::dup2(launch.input >= 0 ? launch.input : ::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) >=
            0 &&
        ::dup2(launch.output, STDOUT_FILENO) >= 0 && ::dup2(launch.errors, STDERR_FILENO) >= 0 &&
        ::sigprocmask(SIG_SETMASK, &none, nullptr) == 0) {
      ::execve(launch.program.c_str(), words, variables);
    }
    error = errno;
    ::_exit(127);
  }
  if (child < 0) return -errno;
  if (error == 0) return child;
  ::waitpid(child, nullptr, 0);
  return -error;
}

}  // namespace

pid_t start_child(Launch launch) {
  const std::vector<char*> words = pointers_to(launch.words);
  const std::vector<char*> variables = pointers_to(launch.variables);
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t child = fork_and_execute(launch, words.data(), variables.data());
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (child < 0) throw SystemError(-child, "cannot start " + in_quotes(launch.program));
  return child;
}

void kill_child(pid_t child) {
  ::kill(-child, SIGKILL);
  ::kill(child, SIGKILL);  // it may have left its group
  ::waitpid(child, nullptr, 0);
}

// Never execvp, which hands a file that it cannot execute to a shell, and may search the run's directory.
std::optional<std::string> find_on_path(const std::string& name) {
  if (name.starts_with('/')) return name;
  const std::string path = environment("PATH").empty() ? "/usr/local/bin:/usr/bin:/bin" : environment("PATH");
  for (std::size_t at = 0, end = 0; at < path.size(); at = end + 1) {
    end = std::min(path.find(':', at), path.size());
    std::string candidate = cat(path.substr(at, end - at), '/', name);
    if (path[at] == '/' && ::access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  return std::nullopt;
}

std::vector<std::string> inherited_variables(const std::function<bool(std::string_view)>& leave_out) {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (!variable.starts_with("NOTIFY_SOCKET=") && !leave_out(variable)) variables.emplace_back(variable);
  }
  return variables;
}

}  // namespace ckptd
