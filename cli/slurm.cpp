#include "cli/slurm.hpp"

#include <fcntl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>

#include "cli/processes.hpp"
#include "common/ipc/socket.hpp"
#include "common/os/child.hpp"
#include "common/os/fail.hpp"
#include "common/os/system.hpp"
#include "libclient/session/admin.hpp"

namespace ckptd::cli {
namespace {

constexpr double kStepTimeout_s = 30;

// 0 outside Slurm.
std::int64_t first_process_of_step(std::int64_t pid) {
  for (auto parent = parent_of_process(pid); parent > 0; parent = parent_of_process(pid = *parent)) {
    if (process_status(*parent, "Name") == "slurmstepd") return pid;
  }
  return 0;
}

bool is_shell_that_exits_at_sigterm(std::int64_t pid) {
  constexpr std::array kShells{"ash", "bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"};
  std::error_code unreadable;
  const auto program = std::filesystem::read_symlink(cat("/proc/", pid, "/exe"), unreadable).filename();
  const std::uint64_t ignored = std::strtoull(process_status(pid, "SigIgn").c_str(), nullptr, 16);
  return std::find(kShells.begin(), kShells.end(), program) != kShells.end() &&
         (ignored >> (SIGTERM - 1) & 1) == 0;
}

pid_t start_daemon_step(const std::string& socket) {
  const auto srun = find_on_path("srun");
  if (!srun) fail(ErrorCode::not_found, "srun is not on the PATH");
  prepare_socket_directory(socket);
  const std::string log_path = socket + ".log";
  const Fd log(::open(log_path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0600));
  if (!log) fail_errno("cannot open ", in_quotes(log_path));
  const Fd here(::open(".", O_PATH | O_CLOEXEC));
  const std::string daemon = std::filesystem::read_symlink("/proc/self/exe").replace_filename("ckptd");
  const pid_t step =
      start_child({.program = *srun,
                   .words = {"srun", "--job-name=ckptd", "--overlap", "--whole", "--nodes=1", "--ntasks=1",
                             "--ntasks-per-node=1", "--nodelist=" + environment("SLURMD_NODENAME"),
                             "--cpu-bind=none", "--mpi=none", "--export=ALL", daemon, "--socket", socket},
                   .variables = inherited_variables([](std::string_view) { return false; }),
                   .directory = here.get(),
                   .umask = 077,
                   .output = log.get(),
                   .errors = log.get()});
  for (const double began_s = monotonic_seconds(); !connect_socket(socket); sleep_seconds(0.02)) {
    if (::waitpid(step, nullptr, WNOHANG) != 0)
      fail(ErrorCode::daemon, "srun failed: see ", in_quotes(log_path));
    if (monotonic_seconds() - began_s < kStepTimeout_s) continue;
    kill_child(step);
    fail(ErrorCode::timeout, "srun did not start it within ", format_seconds(kStepTimeout_s));
  }
  return step;
}

}  // namespace

std::string unsheltered_warning(const std::string& cause) {
  return cat(
      "warning: if Slurm cancels this job or its time runs out, the last snapshot will be lost, since ",
      cause, ". Start the line with `srun ckpt run` or `exec ckpt run`, with no shell in between");
}

SlurmShelter shelter_daemon_from_slurm() {
  const std::int64_t first = first_process_of_step(::getpid());
  if (first == 0 || !is_shell_that_exits_at_sigterm(first)) return {};
  try {
    if (const auto status = admin::status()) {
      const bool dies_with_step =
          first_process_of_step(status->at("pid").as_int()) != status->at("pid").as_int() &&
          status->at("dies_with").as_string() == enclosing_job();
      return {0, dies_with_step ? unsheltered_warning("its daemon was started below a shell") : ""};
    }
    // One more step for each of a job's tasks would flood the controller.
    if (!environment("SLURM_STEP_ID").empty())
      return {0, unsheltered_warning("a shell is this step's first process")};
    return {start_daemon_step(std::filesystem::absolute(daemon_socket_path()))};
  } catch (const Error& error) {
    return {0,
            unsheltered_warning(cat("the daemon could not get a job step of its own (", error.what(), ')'))};
  }
}

}  // namespace ckptd::cli
