#include "tests/simulation/rank_thread.hpp"

#include <utility>

namespace ckptd::test {

RankThread::~RankThread() {
  is_killed_ = true;
  hand_over(Turn::rank);
  thread_.join();
}

void RankThread::hand_over(Turn to) {
  const std::lock_guard lock(mutex_);
  turn_ = to;
  changed_.notify_one();
}

void RankThread::wait_for(Turn turn) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return turn_ == turn; });
}

void RankThread::run() {
  hand_over(Turn::rank);
  wait_for(Turn::simulation);
  if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
}

void RankThread::wait_until(std::function<bool()> condition) { current->yield_until(std::move(condition)); }

void RankThread::yield_until(std::function<bool()> condition) {
  if (!is_killed_ && !condition()) {
    awaited_ = std::move(condition);
    hand_over(Turn::simulation);
    wait_for(Turn::rank);
    awaited_ = nullptr;
  }
  if (is_killed_) throw Killed();
}

void RankThread::serve() {
  current = this;
  for (wait_for(Turn::rank); !is_killed_; wait_for(Turn::rank)) {
    try {
      task_();
    } catch (const Killed&) {
      return;
    } catch (...) {
      thrown_ = std::current_exception();
    }
    if (is_killed_) return;
    task_ = nullptr;
    hand_over(Turn::simulation);
  }
}

}  // namespace ckptd::test
