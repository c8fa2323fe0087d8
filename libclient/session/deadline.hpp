#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace ckptd {

// Bounds one wait. It throws when what is awaited has made no progress for too long.
class Deadline {
 public:
  struct Limits {
    double stall_s = 0;             // without progress
    std::optional<double> total_s;  // the caller's own timeout
    std::function<void()> on_wait;  // the caller's hook, which runs now and then
    // The cause of a stall and what to do about it. Without one, or if that is empty, the daemon is
    // suspected.
    std::function<std::string()> explain;
  };

  explicit Deadline(Limits limits);
  // For a thread of the library's own, which must not run the host's hook. This takes its place.
  static void set_hook_of_thread(std::function<void()> on_wait);
  // `progress` is any number that changes with it. `what` completes "timed out waiting for".
  void check(std::uint64_t progress, std::string_view what);

 private:
  Limits limits_;
  double started_s_;
  double progress_at_s_;
  double hook_at_s_;
  std::uint64_t progress_ = 0;
};

}  // namespace ckptd
