#include "daemon/server/inherited.hpp"

#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <vector>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/os/system.hpp"

namespace ckptd {
namespace {

// A descriptor inherited from a trainer could keep its launcher's pipe, or its GPU, open for ever.
void close_inherited() {
  std::vector<int> fds;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
    fds.push_back(std::stoi(entry.path().filename()));
  for (const int fd : fds) {
    if (fd > STDERR_FILENO) ::close(fd);
  }
}

void raise_soft_limits() {
  constexpr rlim_t kStackBytes = 8 * kMiB;
  for (int resource = 0; resource < RLIMIT_NLIMITS; ++resource) {
    rlimit limit{};
    if (resource == RLIMIT_CORE || ::getrlimit(resource, &limit) != 0) continue;
    limit.rlim_cur = resource == RLIMIT_STACK ? std::min(limit.rlim_max, kStackBytes) : limit.rlim_max;
    ::setrlimit(resource, &limit);
  }
  // The C library has already taken the size of each thread's stack from the job's limit.
  pthread_attr_t attributes;
  ::pthread_attr_init(&attributes);
  ::pthread_attr_setstacksize(&attributes, kStackBytes);
  ::pthread_setattr_default_np(&attributes);
  ::pthread_attr_destroy(&attributes);
  set_advice_on_limits(
      "The daemon has that hard limit from the job that started it. Run `ckpt stop`, with --force if it "
      "cannot "
      "write, and let a job without the limit start the next daemon");
}

void reset_scheduling() {
  constexpr int kIoPriorityOfProcess = 1;
  const sched_param usual{};
  ::sched_setscheduler(0, SCHED_OTHER, &usual);
  ::setpriority(PRIO_PROCESS, 0, 0);
  ::syscall(SYS_ioprio_set, kIoPriorityOfProcess, 0, 0);
  ::prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0);
  // Where Slurm has no cgroups, these are all that keeps a job's own daemon off other jobs' cores and memory.
  if (!environment("SLURM_JOB_ID").empty()) return;
  cpu_set_t all;
  std::memset(&all, 0xff, sizeof all);
  ::sched_setaffinity(0, sizeof all, &all);
  ::syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

}  // namespace

void shed_inheritance() {
  raise_soft_limits();
  close_inherited();
  ::umask(022);  // for the socket's directory, lock and log
  sigset_t none;
  sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
  reset_scheduling();
}

}  // namespace ckptd
