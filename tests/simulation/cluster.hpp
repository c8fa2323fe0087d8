#pragma once

// Jobs on two nodes that share one simulated volume, and send each other no snapshots.

#include <array>

#include "tests/simulation/machines.hpp"

namespace ckptd::test {

class Cluster final : public Machines {
 public:
  // How much room a node's rings get.
  enum class Memory : std::uint8_t { ample, one_slot, none };

  Cluster(std::uint64_t seed, bool listings_lag, std::array<Memory, 2> memory = {});
  ~Cluster() override;

  Volume volume;

  // Opens the run and restores it, with as many tries as that takes.
  void start_job(std::uint32_t world_size);
  // Saves the next step, which is persisted for that cause if there is one. With fewer `ranks` than the job
  // has, it can only be killed afterwards.
  void capture(Cause cause, std::uint32_t ranks = UINT32_MAX);
  // Tries again after each failure, as a patient user would.
  void flush();
  void save() {
    capture(Cause::demanded);
    flush();
  }
  // The next save is of a lower step.
  void go_back() { step_ /= 2; }
  void close_job(Closing how);
  // With all its rings and trainers, as when its machine is taken away.
  void lose_node(std::size_t node);
  // As `ckpt prune` does, once no job is live.
  void prune(std::size_t keep_last);
  // As `ckpt import` does, once the last holder's lease has lapsed.
  void import_state();

  [[nodiscard]] bool has_power() const override { return !power_->dead; }
  void power_on();

  // Throws Violation. It is for when the daemons are at rest or gone.
  void check() { model_.check(*volume.mount()); }
  // Also needs the last capture to be the newest checkpoint, no leftovers, and no memory in rings that nobody
  // needs.
  void check_is_tidy();

 private:
  [[nodiscard]] Volume& volume_of(std::size_t /*node*/) override { return volume; }
  [[nodiscard]] Config config_of(std::size_t node) const override;
  [[nodiscard]] bool listings_lag() const override { return listings_lag_; }

  bool listings_lag_;
  std::array<Memory, 2> memory_;
  std::shared_ptr<Volume::Process> power_;  // dies only when that is cut
  std::int64_t step_ = 0;
  Model model_;
};

}  // namespace ckptd::test
