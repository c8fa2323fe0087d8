#pragma once

#include <atomic>

#include "store/chunks/writer.hpp"

namespace ckptd {

// Spaces out the writes of any number of threads.
class RateCap {
 public:
  explicit RateCap(double bytes_per_s = 0) : bytes_per_s_(bytes_per_s) {}  // 0: no cap
  void set_rate(double bytes_per_s) { bytes_per_s_ = bytes_per_s; }
  // Returns when a write of this size, and all before it, would be over.
  double book(std::uint64_t size_bytes);
  [[nodiscard]] double free_at_s() const { return free_at_s_; }

 private:
  std::atomic<double> bytes_per_s_;
  std::atomic<double> free_at_s_ = 0;
};

// What the writes of all runs have in common. Ordinary writes share the disk by keeping equally many requests
// in flight; an emergency pauses them for as long as it makes progress.
struct DiskShare {
  std::atomic<int> emergencies = 0;
  std::atomic<double> emergency_progress_at_s = 0;
  RateCap cap;
};

// Paces one write. Its methods run on the write's own threads, on the real clock.
class WritePacer final : public Pacer {
 public:
  // `progress` counts up while the write advances, or waits for a good reason.
  WritePacer(DiskShare& share, double max_bytes_per_s, std::atomic<std::uint64_t>& progress)
      : share_(share), cap_(max_bytes_per_s), progress_(progress) {}
  ~WritePacer() override { set_urgent(false); }

  void set_urgent(bool urgent);
  void before_write(std::uint64_t size_bytes) override;
  bool would_wait() override;
  void on_progress() override;

 private:
  [[nodiscard]] bool must_yield() const;

  DiskShare& share_;
  RateCap cap_;
  std::atomic<std::uint64_t>& progress_;
  std::atomic<bool> urgent_ = false;
};

}  // namespace ckptd
