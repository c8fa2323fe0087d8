#pragma once

#include <cstdint>
#include <optional>

#include "daemon/core/base/ring.hpp"
#include "daemon/core/base/run_target.hpp"
#include "daemon/core/base/trainer_link.hpp"
#include "daemon/core/commit/persister.hpp"

namespace ckptd {

// Has a snapshot persisted when the interval (daemon/core/base/interval.hpp) has passed since the last one.
// It runs only on the rank that leads the job. All methods need the run to be open.
class PersistTimer {
 public:
  PersistTimer(const Services& services, const Ring& ring, const RunTarget& target,
               const TrainerLink& trainer, Persister& persister)
      : services_(services), ring_(ring), target_(target), trainer_(trainer), persister_(persister) {}

  // For a trainer that has just opened the run. `exposure` is that of the earlier attempts.
  void restart(const Exposure& exposure);
  // Owes the newest snapshot when the time has come, or asks the trainer for one if that is not new.
  void advance();

  // Empty when there is no timer.
  [[nodiscard]] std::optional<double> interval_s() const;
  [[nodiscard]] double started_at_s() const { return started_at_s_; }

 private:
  void fire(const SlotView& newest);

  const Services& services_;
  const Ring& ring_;
  const RunTarget& target_;
  const TrainerLink& trainer_;
  Persister& persister_;
  Exposure exposure_;
  double started_at_s_ = 0;
  std::uint64_t started_by_sequence_ = 0;  // the snapshot that last restarted it
  std::optional<CheckpointId> durable_when_fired_;
};

}  // namespace ckptd
