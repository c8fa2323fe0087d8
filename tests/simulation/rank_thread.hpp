#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace ckptd::test {

// Lets a simulated rank make the real client's blocking calls. It runs only while the simulation's own thread
// waits for it, so that a seed still decides the order of everything.
class RankThread {
 public:
  RankThread() : thread_([this] { serve(); }) {}
  // Unwinds a task that is under way, with an exception that the client does not catch.
  ~RankThread();

  // These four are for the simulation's thread.
  void give(std::function<void()> task) { task_ = std::move(task); }
  [[nodiscard]] bool is_busy() const { return static_cast<bool>(task_); }
  [[nodiscard]] bool can_run() const { return is_busy() && (!awaited_ || awaited_()); }
  // Until the task waits or ends. Throws what the task threw.
  void run();

  // For the task of whichever thread is running. `condition` is evaluated on the simulation's thread too.
  static void wait_until(std::function<bool()> condition);

 private:
  struct Killed {};
  enum class Turn : std::uint8_t { simulation, rank };

  static inline thread_local RankThread* current = nullptr;

  void serve();
  void yield_until(std::function<bool()> condition);
  void hand_over(Turn to);
  void wait_for(Turn turn);

  std::function<void()> task_;
  std::function<bool()> awaited_;
  std::exception_ptr thrown_;
  bool is_killed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  Turn turn_ = Turn::simulation;
  std::thread thread_;
};

}  // namespace ckptd::test
