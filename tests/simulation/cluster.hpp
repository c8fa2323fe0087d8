#pragma once

// The real daemon core and store, for two nodes, on one thread, a simulated clock and a simulated volume. It
// plays the trainers itself, and keeps a model of what they were told.

#include <deque>
#include <set>
#include <stdexcept>

#include "daemon/core/node/node.hpp"
#include "tests/simulation/volume.hpp"

namespace ckptd::test {

// Something acknowledged is lost, something wrong is restored, or the daemons are stuck.
struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

class Cluster {
 public:
  static constexpr std::size_t kKeepLast = 2;

  Cluster(std::uint64_t seed, bool listings_lag);
  ~Cluster();

  Volume volume;

  // All of these return early when the power is cut. A daemon that is killed is replaced, and gets its rings
  // back from the trainers that live.
  void start_job(std::uint32_t world_size);
  // `ranks` is how many capture it.
  void capture(Cause cause, std::uint32_t ranks = UINT32_MAX);
  void flush();
  void save() {
    capture(Cause::demanded);
    flush();
  }
  void go_back();
  void kill_trainers();
  // With all its rings and trainers, as when its machine is taken away.
  void lose_node(std::size_t node);
  // Lets the daemons finish what the trainers have left.
  void drain();
  // As `ckpt prune` does, once no job is live.
  void prune(std::size_t keep_last);
  // As `ckpt import` does, once the last holder's lease has lapsed.
  void import_state();

  [[nodiscard]] bool has_job() const { return !trainers_.empty() && has_power(); }
  [[nodiscard]] bool has_power() const { return !witness_->dead; }
  void power_on();

  // Throws Violation. It is for when the daemons are at rest or gone.
  void check();
  // Also needs the last capture to be the newest checkpoint, and no leftovers.
  void check_is_tidy();

 private:
  struct Daemon;
  struct Trainer;

  void start_daemon(std::size_t node);
  void step();
  void run_until(const std::function<bool()>& done, const char* what);
  std::optional<protocol::Body> ask(Trainer& trainer, const protocol::Body& request);
  bool connect(Trainer& trainer);
  std::optional<protocol::Body> call(Trainer& trainer, const protocol::Body& request);
  ProcessId next_process() { return {"simulated", "another boot", 1, ++processes_, 1}; }
  void fill_slot(Trainer& trainer, const CheckpointId& id, Cause cause, bool whole);

  std::mt19937_64 random_;
  bool listings_lag_;
  double now_s_ = 1e9;
  std::shared_ptr<Volume::Process> witness_;  // dies only with the power
  std::array<std::unique_ptr<Daemon>, 2> daemons_;
  std::vector<std::shared_ptr<Trainer>> trainers_;
  std::int64_t processes_ = 0;
  std::int64_t step_ = 0;
  std::optional<CheckpointId> last_id_;

  std::map<CheckpointId, std::uint32_t> captured_;  // by all ranks, with their number
  std::map<CheckpointId, bool> acknowledged_;       // with whether it is regular
  std::set<CheckpointId> pruned_;                   // retention was allowed to take these
};

}  // namespace ckptd::test
