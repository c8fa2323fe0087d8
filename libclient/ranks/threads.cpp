#include "libclient/ranks/threads.hpp"

#include <algorithm>

#include "common/os/system.hpp"
#include "libclient/session/deadline.hpp"

namespace ckptd {
namespace {

// No Error, so that nothing takes it for a failure to get over.
struct Stopped : std::exception {};

struct SystemThread final : Threads::Thread {
  explicit SystemThread(std::function<void()> body) : thread(start_thread(std::move(body))) {}
  ~SystemThread() override { thread.join(); }
  std::thread thread;
};

}  // namespace

std::unique_ptr<Threads::Thread> Threads::start(std::function<void()> body) {
  return std::make_unique<SystemThread>(std::move(body));
}

double Threads::now_s() const { return monotonic_seconds(); }

bool Threads::wait(const std::function<bool()>& is_ready, double most_s, double longest_pause_s) {
  constexpr double kShortestPause_s = 20e-6;
  const double began_at_s = now_s();
  Lock lock(mutex_);
  for (double quiet_since_s = began_at_s;;) {
    const std::uint64_t wakes = wakes_;
    lock.unlock();
    if (is_ready()) return true;
    const double left_s = most_s - (now_s() - began_at_s);
    if (left_s <= 0) return false;
    const double pause_s = std::clamp((now_s() - quiet_since_s) / 8, kShortestPause_s, longest_pause_s);
    lock.lock();
    if (wakes == wakes_) woken_.wait_for(mutex_, std::chrono::duration<double>(std::min(pause_s, left_s)));
    if (wakes != wakes_) quiet_since_s = now_s();
  }
}

void Threads::wake() {
  const Lock lock(mutex_);
  ++wakes_;
  woken_.notify_all();
}

void Task::start(std::function<void()> work) {
  thread_.reset();
  is_running_ = true;
  thread_ = threads_.start([this, work = std::move(work)] {
    Deadline::set_hook_of_thread([this] { check(); });
    std::optional<protocol::Failure> failure;
    try {
      work();
    } catch (const std::exception&) {
      if (!must_stop_) failure = protocol::failure_from(std::current_exception());
    }
    Lock lock(mutex_);
    failure_ = std::move(failure);
    lock.unlock();
    is_running_ = false;
    threads_.wake();
  });
}

void Task::stop() {
  must_stop_ = true;
  threads_.wake();
  thread_.reset();
  is_running_ = false;
}

std::optional<protocol::Failure> Task::failure() const {
  const Lock lock(mutex_);
  return is_running_ ? std::nullopt : failure_;
}

bool Task::wait(const std::function<bool()>& is_ready, double most_s, double longest_pause_s) const {
  const bool came = threads_.wait([&] { return must_stop_ || is_ready(); }, most_s, longest_pause_s);
  check();
  return came;
}

void Task::check() const {
  if (must_stop_) throw Stopped();
}

}  // namespace ckptd
