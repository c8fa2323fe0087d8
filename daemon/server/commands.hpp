#pragma once

#include <atomic>
#include <cmath>
#include <deque>
#include <map>

#include "daemon/core/base/commit_event.hpp"
#include "daemon/core/base/services.hpp"

namespace ckptd {

// Runs the on_commit commands, each run's one at a time and in order. No write ever waits for one.
// It must outlive its background work.
class Commands {
 public:
  explicit Commands(std::function<void(Work, Completion)> background) : background_(std::move(background)) {}

  void push(const CommitEvent& commit);
  // Whatever has not finished by then is killed, or never started.
  void finish_within(double seconds);

  [[nodiscard]] bool is_idle() const { return queues_.empty(); }
  [[nodiscard]] List pending() const;
  [[nodiscard]] std::uint64_t failures() const { return failures_; }

 private:
  void start(const CommitEvent& commit);
  void report(const CommitEvent& commit, const std::string& fault);

  std::function<void(Work, Completion)> background_;
  std::map<std::string, std::deque<CommitEvent>> queues_;  // by the run's path; the first of each is running
  std::atomic<double> deadline_s_ = HUGE_VAL;
  std::uint64_t failures_ = 0;
};

}  // namespace ckptd
