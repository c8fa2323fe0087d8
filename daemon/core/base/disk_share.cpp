#include "daemon/core/base/disk_share.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "common/os/system.hpp"

namespace ckptd {
namespace {

constexpr double kStalledEmergency_s = 1;
// Writes run this far ahead of the cap, as they would queue before a slow disk.
constexpr double kLead_s = 0.02;

}  // namespace

double RateCap::book(std::uint64_t size_bytes) {
  const double rate = bytes_per_s_;
  if (rate == 0) return 0;
  double before_s = free_at_s_;
  double after_s = 0;
  do {
    after_s = std::max(before_s, monotonic_seconds()) + static_cast<double>(size_bytes) / rate;
  } while (!free_at_s_.compare_exchange_weak(before_s, after_s));
  return after_s;
}

void WritePacer::set_urgent(bool urgent) {
  if (urgent_.exchange(urgent) == urgent) return;
  if (urgent) share_.emergency_progress_at_s = monotonic_seconds();
  share_.emergencies += urgent ? 1 : -1;
}

bool WritePacer::must_yield() const {
  return !urgent_ && share_.emergencies > 0 &&
         monotonic_seconds() - share_.emergency_progress_at_s < kStalledEmergency_s;
}

void WritePacer::before_write(std::uint64_t size_bytes) {
  const double start_s = std::max(cap_.book(size_bytes), share_.cap.book(size_bytes)) - kLead_s;
  while (must_yield() || monotonic_seconds() < start_s) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    on_progress();
  }
}

bool WritePacer::would_wait() {
  return std::max(cap_.free_at_s(), share_.cap.free_at_s()) - monotonic_seconds() > kLead_s / 4;
}

void WritePacer::on_progress() {
  progress_.fetch_add(1, std::memory_order_relaxed);
  if (urgent_) share_.emergency_progress_at_s = monotonic_seconds();
}

}  // namespace ckptd
