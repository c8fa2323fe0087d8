#include "libclient/cuda/release.hpp"

#include <deque>

#include "common/os/mutex.hpp"
#include "common/os/system.hpp"

namespace ckptd::cuda {
namespace {

class Releases {
 public:
  // Never destroyed, since its thread may outlive `main`.
  static Releases& get() {
    static auto* const releases = new Releases;
    return *releases;
  }

  void add(std::function<void()> release) {
    const Lock lock(mutex_);
    queue_.push_back(std::move(release));
    start();
  }

  void postpone(bool postponed) {
    const Lock lock(mutex_);
    postponed_ = postponed;
    start();
  }

  void wait() {
    const Lock lock(mutex_);
    ended_.wait_for(mutex_, std::chrono::seconds(2), [this] {
      mutex_.assume_held();
      return !running_;
    });
  }

 private:
  void start() CKPTD_REQUIRES(mutex_) {
    if (running_ || postponed_ || queue_.empty()) return;
    try {
      start_thread([this] { run(); }).detach();
      running_ = true;
    } catch (const std::exception&) {
      return;  // there is no thread to be had, and the next release tries again
    }
  }

  void run() {
    Lock lock(mutex_);
    while (!postponed_ && !queue_.empty()) {
      const auto release = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      release();
      lock.lock();
    }
    running_ = false;
    ended_.notify_all();
  }

  Mutex mutex_;
  Condition ended_;
  std::deque<std::function<void()>> queue_ CKPTD_GUARDED_BY(mutex_);
  bool running_ CKPTD_GUARDED_BY(mutex_) = false;
  bool postponed_ CKPTD_GUARDED_BY(mutex_) = false;
};

}  // namespace

void release_later(std::function<void()> release) { Releases::get().add(std::move(release)); }
void wait_for_releases() { Releases::get().wait(); }
void postpone_releases(bool postpone) { Releases::get().postpone(postpone); }

}  // namespace ckptd::cuda
