#pragma once

// The real client and daemon core on several nodes, under a simulated clock. One thread runs at a time, in an
// order that the seed decides. A subclass gives the nodes their disks, and says what the job does.

#include <random>

#include "libclient/api/open.hpp"
#include "tests/simulation/model.hpp"
#include "tests/simulation/simulated_session.hpp"
#include "tests/support/reductions.hpp"

namespace ckptd::test {

class Machines {
 public:
  Machines(const Machines&) = delete;
  Machines& operator=(const Machines&) = delete;
  virtual ~Machines() = default;

  // One in so many of a daemon's sleeps ends with the trainers killed, as in the middle of a stream.
  std::uint64_t sleeps_per_kill = 0;

  // All that waits returns early when the power is cut. A daemon that is killed is replaced, and gets its
  // rings back from the trainers that live. When a rank's call throws, the job is killed, as its launcher
  // would do.
  [[nodiscard]] virtual bool has_power() const = 0;
  [[nodiscard]] bool has_job() const { return !ranks_.empty() && has_power(); }
  void kill_trainers();
  // Lets the daemons finish what the trainers have left.
  void drain();

 protected:
  static constexpr double kStuckAfter_s = 900;

  struct Rank {
    std::uint32_t number;
    std::size_t node;
    std::vector<SimulatedSession*> sessions;
    std::vector<std::shared_ptr<Volume::Process>> processes;
    std::shared_ptr<Client> client;
    bool waits_for_ranks = false;
    RankThread thread;  // last, so that its task has ended before the client goes
  };

  Machines(std::uint64_t seed, std::size_t nodes);

  [[nodiscard]] virtual Volume& volume_of(std::size_t node) = 0;
  [[nodiscard]] virtual Config config_of(std::size_t node) const = 0;
  [[nodiscard]] virtual bool listings_lag() const { return false; }
  // Runs between two steps.
  virtual void on_step() {}

  void start_daemon(std::size_t node);
  // Replaces the job by one with a rank on each of these nodes, which has yet to open the run.
  void launch(const std::vector<std::size_t>& nodes);
  // For the rank's own thread.
  void open(Rank& rank, Options options, const std::function<void(const protocol::Committed&)>& on_committed);
  // Has the first `count` ranks do it. Returns whether the job is still there.
  bool on_ranks(const char* what, const std::function<void(Rank&)>& task, std::size_t count = SIZE_MAX);
  void run_until(const std::function<bool()>& done, const char* what);
  // Sends a request whose answer nobody waits for.
  void tell_daemon(std::size_t node, protocol::Body request);
  ProcessId next_process() { return {"simulated", "another boot", 1, ++processes_, 1}; }

  std::mt19937_64 random_;
  double now_s_ = 1e9;
  std::vector<std::unique_ptr<SimulatedDaemon>> daemons_;
  std::vector<std::unique_ptr<Rank>> ranks_;

 private:
  class ClientThreads;

  void step();
  bool step_a_thread();
  // For a daemon's background work, which may be waiting for a trainer to stream.
  void sleep(double seconds);
  void step_daemon(std::size_t node, bool is_idle);
  [[nodiscard]] std::vector<RankThread*> runnable() const;
  void hang_up_all();

  std::exception_ptr rank_failure_;  // from within a sleep
  std::optional<Reductions> reductions_;
  std::vector<RankThread*> client_threads_;
  std::int64_t processes_ = 0;
};

}  // namespace ckptd::test
