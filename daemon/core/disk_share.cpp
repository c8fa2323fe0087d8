#include "daemon/core/disk_share.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "common/system.hpp"

namespace ckptd {
namespace {

constexpr double kStalled_s = 1;
// Writes run this far ahead of the cap, as they would queue before a slow disk.
constexpr double kLead_s = 0.02;

}  // namespace

void Turn::set_urgent(bool urgent) {
  if (urgent_.exchange(urgent) == urgent) return;
  if (urgent) share_.emergency_progress_at_s = monotonic_seconds();
  share_.emergencies += urgent ? 1 : -1;
}

bool Turn::must_yield() const {
  return !urgent_ && share_.emergencies > 0 &&
         monotonic_seconds() - share_.emergency_progress_at_s < kStalled_s;
}

void Turn::before_write(std::uint64_t size_bytes) {
  double start_s = 0;
  if (max_bytes_per_s_ > 0) {
    const std::lock_guard lock(mutex_);
    free_at_s_ =
        std::max(free_at_s_, monotonic_seconds()) + static_cast<double>(size_bytes) / max_bytes_per_s_;
    start_s = free_at_s_ - kLead_s;
  }
  while (must_yield() || monotonic_seconds() < start_s) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    on_progress();
  }
}

bool Turn::would_wait() {
  if (max_bytes_per_s_ == 0) return false;
  const std::lock_guard lock(mutex_);
  return free_at_s_ - monotonic_seconds() > kLead_s / 4;
}

void Turn::on_progress() {
  progress_.fetch_add(1, std::memory_order_relaxed);
  if (urgent_) share_.emergency_progress_at_s = monotonic_seconds();
}

}  // namespace ckptd
