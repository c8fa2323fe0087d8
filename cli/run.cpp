// The first process of a container or a Slurm step. All die when that exits, so it exits last.

#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <iostream>
#include <map>
#include <set>

#include "cli/cli.hpp"
#include "cli/processes.hpp"
#include "cli/slurm.hpp"
#include "common/ipc/channel.hpp"
#include "common/os/system.hpp"
#include "libclient/session/admin.hpp"
#include "store/format/catalog.hpp"

namespace ckptd::cli {
namespace {

void say(const std::string& text) { std::cerr << cat("ckpt: ", printable(text), '\n'); }

// Whether the process lives, and is none of this one's descendants. Its orphans come back to it.
bool is_stranger(std::int64_t pid) {
  for (bool first = true; pid != ::getpid(); first = false) {
    const auto parent = parent_of_process(pid);
    if (!parent) return !first && pid == 0;
    pid = *parent;
  }
  return false;
}

// The daemon may serve other jobs too, which must be neither disturbed nor waited for.
class OwnRuns {
 public:
  OwnRuns() {
    try {
      const auto status = admin::status();
      if (!status) return;
      for (const Value& run : status->at("runs").as_list()) earlier_.insert(identity(run));
    } catch (const Error&) {
      return;  // the trainer will meet the same error, if it needs a daemon at all
    }
  }

  // Throws ErrorCode::not_found when it is too late.
  void persist() {
    const auto status = admin::status();
    if (!status) return check_disks();
    awaited_.clear();
    for (const Value& run : status->at("runs").as_list()) {
      if (is_own(run) && !run.at("remote").is(Value::Kind::none))
        mirrored_.insert(run.at("path").as_string());
      if (const Value& step = run.at("captured_step");
          is_own(run) && !is_settled(run) && step.is(Value::Kind::integer))
        awaited_[run.at("path").as_string()] = step.as_int();
    }
    // One run's failing disk must not keep the others from being asked.
    std::exception_ptr failure;
    for (const auto& [path, step] : std::map(awaited_)) {
      try {
        // Only the daemon can still reach a run that was deleted, or has just moved.
        admin::persist(::access(path.c_str(), F_OK) == 0 ? path : "");
        awaited_.erase(path);
      } catch (const Error&) {
        failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
  }

  struct Uploads {
    bool busy = false;
    std::string error;
  };
  // Empty when the daemon has gone, which it does only after its last upload or on a failure.
  [[nodiscard]] std::optional<Uploads> uploads() {
    const auto status = admin::status();
    if (!status) return std::nullopt;
    Uploads uploads;
    for (const Value& run : status->at("runs").as_list()) {
      const Value& remote = run.at("remote");
      if (remote.is(Value::Kind::none) || !is_own(run)) continue;
      mirrored_.insert(run.at("path").as_string());
      uploads.busy = uploads.busy || remote.at("busy").as_bool();
      if (!remote.at("error").is(Value::Kind::none)) uploads.error = remote.at("error").as_string();
    }
    return uploads;
  }

  // By what the daemon has left in the directories.
  void check_uploaded() const {
    for (const std::string& path : mirrored_) {
      if (::access(path.c_str(), F_OK) != 0) continue;  // it was deleted, or is here under its new name too
      const auto disk = open_disk(path);
      const auto newest = newest_record(*disk);
      if (newest && !Catalog::read(*disk).value_or(Catalog{}).whole.contains(newest->id))
        fail(ErrorCode::io, "the daemon stopped before step ", newest->id.step, " of ", in_quotes(path),
             " was uploaded");
    }
  }

  // Whether an on_commit command has yet to finish.
  [[nodiscard]] bool have_commands() const {
    const auto status = admin::status();
    if (!status) return false;
    std::set<std::string> others = earlier_;
    for (const Value& run : status->at("runs").as_list()) {
      if (!is_own(run)) others.insert(identity(run));
    }
    const List& pending = status->at("commands").as_list();
    return std::any_of(pending.begin(), pending.end(),
                       [&](const Value& run) { return !others.contains(identity(run)); });
  }

 private:
  static bool is_settled(const Value& run) {
    constexpr auto kNone = Value::Kind::none;
    return run.at("trainer_pid").is(kNone) && run.at("next_persist").is(kNone) && run.at("error").is(kNone);
  }

  // A daemon that went away has either finished, on a signal of its own, or died.
  void check_disks() const {
    for (const auto& [path, step] : awaited_) {
      if (const auto record = newest_record(*open_disk(path)); !record || record->id.step < step)
        fail(ErrorCode::not_found, "the daemon died before step ", step, " of ", in_quotes(path),
             " was durable");
    }
  }

  static std::string identity(const Value& run) {
    return cat(cell(run.at("attempt")), ' ', cell(run.at("path")));
  }

  [[nodiscard]] bool is_own(const Value& run) const {
    const Value& pid = run.at("trainer_pid");
    return pid.is(Value::Kind::integer) ? !is_stranger(pid.as_int()) : !earlier_.contains(identity(run));
  }

  std::set<std::string> earlier_;
  std::set<std::string> mirrored_;               // by path
  std::map<std::string, std::int64_t> awaited_;  // the newest step, by path
};

// Talks to the daemon on a thread, so that signals are forwarded meanwhile. It is never destroyed.
class Saver {
 public:
  explicit Saver(double patience_s) : patience_s_(patience_s) {
    start_thread([this] { work(); }).detach();
  }

  std::atomic<bool> warned = false;  // the job may be killed at any moment
  std::atomic<bool> command_ended = false;
  std::atomic<bool> saved = false;
  std::atomic<bool> uploaded = false;
  std::atomic<bool> done = false;

 private:
  void work() {
    for (bool tried = false; !command_ended; ::poll(nullptr, 0, 20)) {
      if (warned && !std::exchange(tried, true)) try_persist();
    }
    const double deadline_s = monotonic_seconds() + patience_s_;
    while (try_persist() && monotonic_seconds() < deadline_s) ::poll(nullptr, 0, 500);
    saved = durable_;
    uploaded = durable_ && wait_for_uploads();
    try {
      while (durable_ && !warned && runs_.have_commands()) ::poll(nullptr, 0, 100);
    } catch (const Error& error) {
      say(error.what());
    }
    done = true;
  }

  // Each try has a deadline of its own, so this waits for as long as none fails.
  bool wait_for_uploads() {
    try {
      for (double fine_at_s = monotonic_seconds();; ::poll(nullptr, 0, 100)) {
        std::optional<OwnRuns::Uploads> uploads;
        try {
          uploads = runs_.uploads();
        } catch (const Disconnected&) {
          continue;  // it is exiting
        }
        if (!uploads) break;
        if (uploads->error.empty()) {
          if (!uploads->busy) return true;
          fine_at_s = monotonic_seconds();
          continue;
        }
        if (std::exchange(last_error_, uploads->error) != uploads->error) say(uploads->error);
        if (!uploads->busy || monotonic_seconds() - fine_at_s > patience_s_) return false;
      }
      runs_.check_uploaded();
      return true;
    } catch (const Error& error) {
      say(error.what());
      return false;
    }
  }

  // Returns whether another try could help.
  bool try_persist() {
    durable_ = false;
    try {
      runs_.persist();
      durable_ = true;
      return false;
    } catch (const Error& error) {
      // A daemon that leaves is no news yet: the next try looks at what it has written.
      if (error.code() == ErrorCode::daemon && !std::exchange(lost_daemon_, true)) return try_persist();
      if (std::exchange(last_error_, error.what()) != error.what()) say(error.what());
      return error.code() != ErrorCode::not_found;
    }
  }

  OwnRuns runs_;
  double patience_s_;
  bool durable_ = false;
  bool lost_daemon_ = false;
  std::string last_error_;
};

// Returns an errno.
int spawn(const std::vector<std::string>& command, const sigset_t& mask, pid_t& child) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &mask);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  const int error = ::posix_spawnp(&child, words[0], nullptr, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  return error;
}

// Returns the command's exit status as a shell would give it, once it has ended.
std::optional<int> reap(pid_t child, const std::function<void(pid_t)>& on_other) {
  std::optional<int> exit_status;
  int status = 0;
  for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
    if (pid == child)
      exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    else
      on_other(pid);
  }
  return exit_status;
}

}  // namespace

int run(const Arguments& arguments) {
  const SlurmShelter shelter = shelter_daemon_from_slurm();
  if (!shelter.warning.empty()) say(shelter.warning);

  sigset_t watched;
  sigset_t inherited;
  sigfillset(&watched);
  // Job control stops this process along with the command.
  for (const int number : {SIGTSTP, SIGTTIN, SIGTTOU}) sigdelset(&watched, number);
  ::pthread_sigmask(SIG_BLOCK, &watched, &inherited);
  std::signal(SIGCHLD, SIG_DFL);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);

  Saver& saver = *new Saver(arguments.retry_s);
  pid_t child = 0;
  if (const int error = spawn(arguments.command, inherited, child); error != 0) {
    say(SystemError(error, "cannot start " + in_quotes(arguments.command[0])).what());
    ::_exit(error == ENOENT ? 127 : 126);
  }

  const auto on_other_exit = [&](pid_t pid) {
    if (pid == shelter.step && !saver.warned && !saver.command_ended)
      say(unsheltered_warning("the daemon's own job step has ended"));
  };
  int exit_status = 0;
  while (!saver.done) {
    constexpr timespec kLook{0, 20'000'000};
    siginfo_t info{};
    const int number = ::sigtimedwait(&watched, &info, saver.command_ended ? &kLook : nullptr);
    if (number == SIGTERM || number == SIGHUP || number == SIGINT) saver.warned = true;
    if (number == SIGCHLD) {
      if (const auto status = reap(child, on_other_exit); status && !saver.command_ended) {
        exit_status = *status;
        saver.command_ended = true;
      }
    } else if (saver.command_ended) {
      if (number == SIGQUIT) break;
      if (number == SIGINT) say("waiting for the last snapshot to be durable. SIGQUIT (Ctrl-\\) gives up");
    } else if (number > 0 && number != SIGPIPE) {
      // A terminal's keys have reached the command already.
      const bool typed = info.si_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT);
      if (!typed) ::kill(child, number);
    }
  }
  if (!saver.saved) say("gave up waiting: the newest snapshot may not be on disk");
  if (saver.saved && !saver.uploaded) say("gave up waiting: the newest checkpoint may not be on the remote");
  ::_exit(exit_status == 0 && !saver.uploaded ? 1 : exit_status);  // the thread may still run
}

}  // namespace ckptd::cli
