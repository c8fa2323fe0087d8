#pragma once

#include <cstdint>
#include <map>

#include "daemon/core/node/run_table.hpp"

namespace ckptd {

// Brings all runs to where the daemon can exit without loss:
//   1. each run's newest snapshot becomes owed;
//   2. once a job's ranks on this node have delivered theirs, its last checkpoint is uploaded;
//   3. when that is over for every run, the daemon may exit.
class Shutdown {
 public:
  explicit Shutdown(const RunTable& runs) : runs_(runs) {}

  // With `force`, failing writes and all uploads are given up.
  void begin(bool force) { stage_ = force ? Stage::forced : Stage::orderly; }
  // Only once it has begun.
  void advance();
  // For a run that is about to be destroyed.
  void forget(const Run& run) { newest_at_stop_.erase(&run); }

  [[nodiscard]] bool has_begun() const { return stage_ != Stage::none; }
  [[nodiscard]] bool is_forced() const { return stage_ == Stage::forced; }
  [[nodiscard]] bool is_complete() const;
  // Whether the run owes a snapshot that this daemon should still write.
  [[nodiscard]] bool allows_write(const Run& run) const;

 private:
  enum class Stage : std::uint8_t { none, orderly, forced };

  [[nodiscard]] std::uint64_t last_to_deliver(const Run& run) const;
  [[nodiscard]] std::uint64_t last_to_write(const Run& run) const;
  [[nodiscard]] bool has_given_up(const Run& run) const { return is_forced() && run.is_failing(); }

  const RunTable& runs_;
  Stage stage_ = Stage::none;
  std::map<const Run*, std::uint64_t> newest_at_stop_;  // sequence numbers
};

}  // namespace ckptd
