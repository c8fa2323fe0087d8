#include "tests/simulation/machines.hpp"

#include <sys/prctl.h>

#include <algorithm>

#include "daemon/core/base/log.hpp"

namespace ckptd::test {
namespace {

struct Listener : Peer {
  void send(protocol::Message message) override { answer = std::move(message); }
  void watch(const ProcessId& /*process*/, Fd /*pidfd*/) override {}
  [[nodiscard]] bool is_gone() const override { return true; }
  protocol::Message answer;
};

}  // namespace

// The threads that a client starts take their turns with all the others.
class Machines::ClientThreads final : public Threads {
 public:
  explicit ClientThreads(Machines& machines) : machines_(machines) {}

  std::unique_ptr<Thread> start(std::function<void()> body) override {
    auto started = std::make_unique<Started>(machines_.client_threads_);
    started->thread.give(std::move(body));
    return started;
  }
  [[nodiscard]] double now_s() const override { return machines_.now_s_; }
  bool wait(const std::function<bool()>& is_ready, double most_s, double /*longest_pause_s*/) override {
    bool has_come = false;
    RankThread::wait_until([&, until_s = now_s() + most_s] {
      return (has_come = has_come || is_ready()) || now_s() >= until_s;
    });
    return has_come;
  }
  void wake() override {}

 private:
  struct Started final : Thread {
    explicit Started(std::vector<RankThread*>& all) : threads(all) { threads.push_back(&thread); }
    ~Started() override { std::erase(threads, &thread); }
    std::vector<RankThread*>& threads;
    RankThread thread;
  };
  Machines& machines_;
};

Machines::Machines(std::uint64_t seed, std::size_t nodes) : random_(seed), daemons_(nodes) {
  // Clearing huge pages for tiny transfers would take most of the time.
  ::prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  if (!environment("CKPTD_TRACE").empty()) log::start();
}

void Machines::start_daemon(std::size_t node) {
  daemons_[node] = std::make_unique<SimulatedDaemon>();
  SimulatedDaemon& daemon = *daemons_[node];
  Volume& volume = volume_of(node);
  daemon.process = volume.start_process(listings_lag());
  Services services;
  services.background = [&daemon](Work work, Completion completion) {
    daemon.queue.emplace_back(std::move(work), std::move(completion));
  };
  services.now_s = services.wall_s = [this] { return now_s_; };
  services.sleep_s = [this](double seconds) { sleep(seconds); };
  services.open_disk = [&volume, &daemon](Fd, const std::string&, const DiskOptions&) {
    return volume.mount(daemon.process);
  };
  services.available_memory_bytes = [] { return kGiB; };
  services.node_id = services.host_id = 2 * node;
  daemon.node.emplace(std::move(services), config_of(node), kGiB);
}

std::vector<RankThread*> Machines::runnable() const {
  std::vector<RankThread*> threads;
  for (const auto& rank : ranks_) threads.push_back(&rank->thread);
  threads.insert(threads.end(), client_threads_.begin(), client_threads_.end());
  std::erase_if(threads, [](const RankThread* thread) { return !thread->can_run(); });
  return threads;
}

// One thread until it next waits, or one piece of a daemon's background work, in any order that real ones
// could take.
void Machines::step() {
  on_step();
  if (random_() % (client_threads_.empty() ? 2 : 4) != 1 && step_a_thread()) return;
  const bool is_idle = std::ranges::all_of(daemons_, [](const auto& each) { return each->queue.empty(); }) &&
                       runnable().empty();
  step_daemon(random_() % daemons_.size(), is_idle);
  if (rank_failure_) std::rethrow_exception(std::exchange(rank_failure_, nullptr));
}

bool Machines::step_a_thread() {
  const auto threads = runnable();
  if (!threads.empty()) threads[random_() % threads.size()]->run();
  return !threads.empty();
}

void Machines::sleep(double seconds) {
  now_s_ += seconds;
  if (rank_failure_) return;
  try {
    const bool is_in_a_call =
        std::ranges::any_of(ranks_, [](const auto& rank) { return rank->thread.is_busy(); });
    if (is_in_a_call && sleeps_per_kill > 0 && random_() % sleeps_per_kill == 0)
      fail(ErrorCode::io, "killed");
    step_a_thread();
  } catch (const std::exception&) {
    rank_failure_ = std::current_exception();
    hang_up_all();
  }
}

void Machines::step_daemon(std::size_t node, bool is_idle) {
  if (daemons_[node]->process->dead) start_daemon(node);
  SimulatedDaemon& daemon = *daemons_[node];
  now_s_ += is_idle ? 0.1 : 0.001;
  for (const auto& rank : ranks_) {
    for (SimulatedSession* session : rank->sessions) {
      if (rank->node == node) session->advance();
    }
  }
  if (!daemon.queue.empty()) {
    const auto chosen = daemon.queue.begin() + static_cast<std::ptrdiff_t>(random_() % daemon.queue.size());
    const auto [work, completion] = std::move(*chosen);
    daemon.queue.erase(chosen);
    std::exception_ptr error;
    try {
      work();
    } catch (const Error&) {
      error = std::current_exception();
    }
    if (daemon.process->dead) return;
    completion(error);
  }
  if (is_idle || random_() % 32 == 0) daemon.node->on_tick();
  daemon.node->advance();
}

void Machines::run_until(const std::function<bool()>& done, const char* what) {
  for (const double start_s = now_s_; has_power() && !done(); step()) {
    if (now_s_ - start_s > kStuckAfter_s) violated("stuck waiting for ", what);
  }
}

bool Machines::on_ranks(const char* what, const std::function<void(Rank&)>& task, std::size_t count) {
  if (!has_job()) return false;
  const bool is_everyone = count >= ranks_.size();
  for (const auto& rank : std::span(ranks_).first(std::min(count, ranks_.size())))
    rank->thread.give([task, &rank = *rank] { task(rank); });
  const auto has_ended = [is_everyone](const auto& rank) {
    return !rank->thread.is_busy() || (!is_everyone && rank->waits_for_ranks && !rank->thread.can_run());
  };
  try {
    run_until([&] { return std::ranges::all_of(ranks_, has_ended); }, what);
  } catch (const Error& error) {
    // Only the disks and the links fail, so nothing else may go wrong for a client.
    if (error.code() != ErrorCode::io && error.code() != ErrorCode::busy &&
        error.code() != ErrorCode::not_found)
      violated("a client failed: ", error.what());
    log::info("the job ends, since ", error.what());
    kill_trainers();
  }
  // A task must not outlive what it refers to.
  if (!has_power() || std::ranges::any_of(ranks_, [](const auto& rank) { return rank->thread.is_busy(); }))
    kill_trainers();
  return has_job();
}

void Machines::launch(const std::vector<std::size_t>& nodes) {
  kill_trainers();
  reductions_.emplace(nodes.size());
  for (std::uint32_t rank = 0; rank < nodes.size(); ++rank) ranks_.emplace_back(new Rank{rank, nodes[rank]});
}

void Machines::open(Rank& rank, Options options,
                    const std::function<void(const protocol::Committed&)>& on_committed) {
  const auto reduce = [&rank, start = reductions_->of(rank.number)](std::span<std::int64_t> values) {
    return [&rank, is_done = start(values)] {
      rank.waits_for_ranks = true;
      RankThread::wait_until(is_done);
      rank.waits_for_ranks = false;
      return true;
    };
  };
  const Surroundings around{
      .inquire =
          [this, &rank](const protocol::Inquire& request) {
            const auto listener = std::make_shared<Listener>();
            daemons_[rank.node]->node->handle(listener, {1, request});
            return answer_of<protocol::Introduced>(listener->answer);
          },
      .connect =
          [this, &rank, on_committed](protocol::Open request) {
            return std::make_unique<SimulatedSession>(
                std::move(request),
                SimulatedSession::Surroundings{daemons_[rank.node], now_s_, on_committed, rank.sessions});
          },
      .threads = std::make_shared<ClientThreads>(*this)};
  const auto size = static_cast<std::uint32_t>(ranks_.size());
  Volume& volume = volume_of(rank.node);
  rank.client = join_attempt(volume.mount(rank.processes.emplace_back(volume.start_process(listings_lag()))),
                             Group(rank.number, size, reduce, {}),
                             {.path = "/simulated",
                              .settings = "null",
                              .rank = rank.number,
                              .world_size = size,
                              .process = next_process()},
                             std::move(options), around);
}

void Machines::tell_daemon(std::size_t node, protocol::Body request) {
  SimulatedDaemon& daemon = *daemons_[node];
  if (!daemon.process->dead) daemon.node->handle(std::make_shared<Listener>(), {1, std::move(request)});
}

void Machines::hang_up_all() {
  for (const auto& rank : ranks_) {
    for (SimulatedSession* session : rank->sessions) session->hang_up();
  }
}

void Machines::kill_trainers() {
  hang_up_all();
  for (const auto& rank : ranks_) {
    for (const auto& process : rank->processes) process->dead = true;
  }
  ranks_.clear();
}

void Machines::drain() {
  kill_trainers();
  const auto is_at_rest = [](const auto& daemon) { return daemon->node->is_idle() && daemon->queue.empty(); };
  run_until([&] { return std::ranges::all_of(daemons_, is_at_rest); }, "the daemons to finish");
}

}  // namespace ckptd::test
