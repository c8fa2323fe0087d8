#pragma once

#include <atomic>
#include <cmath>
#include <functional>
#include <memory>
#include <optional>

#include "common/ipc/protocol.hpp"
#include "common/os/mutex.hpp"

namespace ckptd {

// The threads that talk to other ranks, and their clock. A simulation puts its own in their place.
class Threads {
 public:
  struct Thread {
    virtual ~Thread() = default;  // waits for its end
  };
  static constexpr double kUsualPause_s = 0.002;

  virtual ~Threads() = default;
  virtual std::unique_ptr<Thread> start(std::function<void()> body);
  [[nodiscard]] virtual double now_s() const;
  // Returns whether `is_ready` came true within `most_s`. A transport cannot wake anyone, so this asks again
  // and again, less often as time passes. `is_ready` must not throw.
  virtual bool wait(const std::function<bool()>& is_ready, double most_s, double longest_pause_s);
  // Has all who wait ask at once.
  virtual void wake();

 private:
  Mutex mutex_;
  Condition woken_;
  std::uint64_t wakes_ CKPTD_GUARDED_BY(mutex_) = 0;
};

// Work in the background, one piece at a time, which ends at its next wait when it is told to stop.
class Task {
 public:
  explicit Task(Threads& threads) : threads_(threads) {}
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  ~Task() { stop(); }

  // These two are for its owner.
  void start(std::function<void()> work);
  void stop();

  [[nodiscard]] bool is_running() const { return is_running_; }
  // What the last work threw.
  [[nodiscard]] std::optional<protocol::Failure> failure() const;

  // These two are for the work itself, and throw when it is to stop.
  bool wait(const std::function<bool()>& is_ready, double most_s = INFINITY,
            double longest_pause_s = Threads::kUsualPause_s) const;
  void check() const;

 private:
  Threads& threads_;
  std::atomic<bool> is_running_ = false;
  std::atomic<bool> must_stop_ = false;
  mutable Mutex mutex_;
  std::optional<protocol::Failure> failure_ CKPTD_GUARDED_BY(mutex_);
  std::unique_ptr<Threads::Thread> thread_;
};

}  // namespace ckptd
