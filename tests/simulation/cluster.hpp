#pragma once

// The real client, daemon core and store on two nodes, under a simulated clock and on a simulated volume. One
// thread runs at a time, in an order that the seed decides.

#include <array>
#include <random>

#include "libclient/api/client.hpp"
#include "tests/simulation/model.hpp"
#include "tests/simulation/simulated_session.hpp"
#include "tests/support/reductions.hpp"

namespace ckptd::test {

class Cluster {
 public:
  // How much room a node's rings get.
  enum class Memory : std::uint8_t { ample, one_slot, none };

  Cluster(std::uint64_t seed, bool listings_lag, std::array<Memory, 2> memory = {});
  ~Cluster();

  Volume volume;
  // One in so many of a daemon's sleeps ends with the trainers killed, as in the middle of a stream.
  std::uint64_t sleeps_per_kill = 0;

  // All of these return early when the power is cut. A daemon that is killed is replaced, and gets its rings
  // back from the trainers that live. When a rank's call throws, the job is killed, as its launcher would do.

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
  void kill_trainers();
  // With all its rings and trainers, as when its machine is taken away.
  void lose_node(std::size_t node);
  // Lets the daemons finish what the trainers have left.
  void drain();
  // As `ckpt prune` does, once no job is live.
  void prune(std::size_t keep_last);
  // As `ckpt import` does, once the last holder's lease has lapsed.
  void import_state();

  [[nodiscard]] bool has_job() const { return !ranks_.empty() && has_power(); }
  [[nodiscard]] bool has_power() const { return !power_->dead; }
  void power_on();

  // Throws Violation. It is for when the daemons are at rest or gone.
  void check() { model_.check(*volume.mount()); }
  // Also needs the last capture to be the newest checkpoint, no leftovers, and no memory in rings that nobody
  // needs.
  void check_is_tidy();

 private:
  struct Rank {
    std::uint32_t number;
    std::size_t node;
    SimulatedSession* session = nullptr;
    std::shared_ptr<Client> client;
    bool waits_for_ranks = false;
    RankThread thread;  // last, so that its task has ended before the client goes
  };

  void start_daemon(std::size_t node);
  void step();
  bool step_a_rank();
  // For a daemon's background work, which may be waiting for a trainer to stream.
  void sleep(double seconds);
  void step_daemon(std::size_t node, bool is_idle);
  void run_until(const std::function<bool()>& done, const char* what);
  // Has the first `count` ranks do it. Returns whether the job is still there.
  bool on_ranks(const char* what, const std::function<void(Rank&)>& task, std::size_t count = SIZE_MAX);
  void open(Rank& rank);
  ProcessId next_process() { return {"simulated", "another boot", 1, ++processes_, 1}; }

  std::mt19937_64 random_;
  bool listings_lag_;
  std::array<Memory, 2> memory_;
  std::exception_ptr rank_failure_;  // from within a sleep
  double now_s_ = 1e9;
  std::shared_ptr<Volume::Process> power_;  // dies only when that is cut
  std::array<std::unique_ptr<SimulatedDaemon>, 2> daemons_;
  std::optional<Reductions> reductions_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::int64_t processes_ = 0;
  std::int64_t step_ = 0;
  Model model_;
};

}  // namespace ckptd::test
