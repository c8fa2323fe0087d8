#pragma once

#include <cstdint>

#include "common/policy/triggers.hpp"

namespace ckptd {

// Keeps what snapshots cost within a share of training time, for `should_checkpoint`.
class Overhead {
 public:
  explicit Overhead(double budget) : budget_(budget) {}

  void on_save_returned(double now_s) { saved_at_s_ = now_s; }
  void on_stall(double stall_s) { stall_s_ = smoothed(stall_s_, stall_s); }
  [[nodiscard]] double stall_s() const { return stall_s_; }

  [[nodiscard]] bool allows_at(double time_s) const { return allows_every(time_s - saved_at_s_); }
  [[nodiscard]] bool allows_every(double period_s) const {
    return fits_overhead(budget_, stall_s_, period_s);
  }

  // The time since an earlier step was first asked about, or 0.
  double measure_step(std::int64_t step, double now_s) {
    const double step_s = asked_step_ >= 0 ? now_s - asked_at_s_ : 0;
    if (std::exchange(asked_step_, step) != step) asked_at_s_ = now_s;
    return step_s;
  }

 private:
  const double budget_;
  double stall_s_ = 0;
  double saved_at_s_ = 0;
  std::int64_t asked_step_ = -1;
  double asked_at_s_ = 0;
};

}  // namespace ckptd
