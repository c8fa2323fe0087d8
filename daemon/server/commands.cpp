#include "daemon/server/commands.hpp"

#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>

#include "common/os/child.hpp"
#include "common/os/system.hpp"
#include "daemon/core/base/log.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kMostWaiting = 64;

struct Field {
  std::string_view placeholder;
  std::string_view variable;
  std::string value;
};
using Fields = std::array<Field, 4>;

Fields fields_of(const CommitEvent& commit) {
  const std::string run = commit.disk->root();
  return {{{"{run}", "CKPTD_RUN=", run},
           {"{id}", "CKPTD_RUN_ID=", commit.run_id},
           {"{step}", "CKPTD_STEP=", cat(commit.id.step)},
           {"{checkpoint}", "CKPTD_CHECKPOINT=", cat(run, '/', paths::checkpoint(commit.id))}}};
}

// In one pass, so that a value which looks like a placeholder stays as it is.
std::string filled(std::string_view word, const Fields& fields) {
  std::string out;
  while (!word.empty()) {
    const auto* field = std::find_if(fields.begin(), fields.end(),
                                     [word](const Field& f) { return word.starts_with(f.placeholder); });
    out += field != fields.end() ? std::string_view(field->value) : word.substr(0, 1);
    word.remove_prefix(field != fields.end() ? field->placeholder.size() : 1);
  }
  return out;
}

std::vector<std::string> environment_with(const Fields& fields) {
  std::vector<std::string> variables = inherited_variables([&fields](std::string_view variable) {
    return std::ranges::any_of(
        fields, [variable](const Field& field) { return variable.starts_with(field.variable); });
  });
  for (const Field& field : fields) variables.push_back(cat(field.variable, field.value));
  return variables;
}

void execute(const CommitEvent& commit, const std::atomic<double>& deadline_s) {
  if (monotonic_seconds() > deadline_s) fail(ErrorCode::timeout, "the daemon stopped before its turn");
  const Fields fields = fields_of(commit);
  std::vector<std::string> words = commit.hooks.on_commit;
  for (std::size_t i = 1; i < words.size(); ++i) words[i] = filled(words[i], fields);
  const auto program = find_on_path(words[0]);
  if (!program)
    fail(ErrorCode::not_found, in_quotes(words[0]), " is not on the daemon's PATH. Give its absolute path");
  const pid_t child =
      start_child({*program, words, environment_with(fields), commit.directory->get(), commit.umask});

  const double timeout_at_s = monotonic_seconds() + commit.hooks.timeout_s;
  int status = 0;
  while (::waitpid(child, &status, WNOHANG) == 0) {
    const double now_s = monotonic_seconds();
    if (now_s > std::min<double>(timeout_at_s, deadline_s)) {
      kill_child(child);
      if (now_s <= timeout_at_s) fail(ErrorCode::timeout, "it was killed, since the daemon stops");
      fail(ErrorCode::timeout, "it was killed after ", format_seconds(commit.hooks.timeout_s),
           ". Raise hooks.timeout");
    }
    ::poll(nullptr, 0, 20);
  }
  if (WIFSIGNALED(status)) fail(ErrorCode::io, "it died of signal ", WTERMSIG(status));
  if (status != 0) fail(ErrorCode::io, "it exited with status ", WEXITSTATUS(status));
}

}  // namespace

void Commands::push(const CommitEvent& commit) {
  if (commit.hooks.on_commit.empty()) return;
  std::deque<CommitEvent>& queue = queues_[commit.opened_as];
  if (queue.size() > kMostWaiting) {
    report(queue[1], "it was dropped, since checkpoints come faster than the command ends");
    queue.erase(queue.begin() + 1);
  }
  queue.push_back(commit);
  if (queue.size() == 1) start(queue.front());
}

void Commands::start(const CommitEvent& commit) {
  background_([this, commit] { execute(commit, deadline_s_); },
              [this, path = commit.opened_as](const std::exception_ptr& error) {
                std::deque<CommitEvent>& queue = queues_[path];
                if (error) report(queue.front(), protocol::failure_from(error).message);
                queue.pop_front();
                if (!queue.empty()) return start(queue.front());
                queues_.erase(path);
              });
}

void Commands::report(const CommitEvent& commit, const std::string& fault) {
  ++failures_;
  log::warning("run ", in_quotes(commit.run_id), ": on_commit failed for step ", commit.id.step, ": ", fault);
}

void Commands::finish_within(double seconds) {
  deadline_s_ = std::min<double>(deadline_s_, monotonic_seconds() + seconds);
}

List Commands::pending() const {
  List runs;
  for (const auto& [path, queue] : queues_)
    runs.emplace_back(Dict{
        {"path", queue.back().disk->root()}, {"attempt", queue.back().id.attempt}, {"count", queue.size()}});
  return runs;
}

}  // namespace ckptd
