#include "tests/simulation/cluster.hpp"

#include <sys/prctl.h>

#include <algorithm>

#include "daemon/core/base/log.hpp"
#include "exchange/import.hpp"
#include "libclient/api/open.hpp"
#include "store/format/attempt.hpp"
#include "store/history/archive.hpp"
#include "store/history/verify.hpp"

namespace ckptd::test {
namespace {

constexpr double kStuckAfter_s = 900;
constexpr std::int64_t kScheduledEvery = 1000;

// For the answer to a request that no client makes.
struct Nobody : Peer {
  void send(protocol::Message /*message*/) override {}
  void watch(const ProcessId& /*process*/, Fd /*pidfd*/) override {}
  [[nodiscard]] bool is_gone() const override { return true; }
};

}  // namespace

Cluster::Cluster(std::uint64_t seed, bool listings_lag, std::array<Memory, 2> memory)
    : volume(seed), random_(seed), listings_lag_(listings_lag), memory_(memory) {
  // Clearing huge pages for tiny transfers would take most of the time.
  ::prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  if (!environment("CKPTD_TRACE").empty()) log::start();
  power_on();
}

Cluster::~Cluster() {
  volume.intercept = nullptr;
  volume.cut_power();
  kill_trainers();
}

void Cluster::power_on() {
  kill_trainers();
  power_ = volume.start_process();
  for (std::size_t node = 0; node < daemons_.size(); ++node) start_daemon(node);
}

void Cluster::start_daemon(std::size_t node) {
  daemons_[node] = std::make_unique<SimulatedDaemon>();
  SimulatedDaemon& daemon = *daemons_[node];
  daemon.process = volume.start_process(listings_lag_);
  Services services;
  services.background = [&daemon](Work work, Completion completion) {
    daemon.queue.emplace_back(std::move(work), std::move(completion));
  };
  services.now_s = services.wall_s = [this] { return now_s_; };
  services.sleep_s = [this](double seconds) { sleep(seconds); };
  services.open_disk = [this, &daemon](Fd, const std::string&, const DiskOptions&) {
    return volume.mount(daemon.process);
  };
  services.available_memory_bytes = [] { return kGiB; };
  Config config;
  config.retention.keep_last = Model::kKeepLast;
  config.client.schedule.stages = {{kScheduledEvery}};
  config.interval.mode = IntervalConfig::Mode::off;
  config.write.compression = Compression::max;
  if (memory_[node] == Memory::one_slot) config.slots = 1;
  if (memory_[node] == Memory::none) config.daemon.memory_bytes = kKiB;
  daemon.node.emplace(std::move(services), std::move(config), kGiB);
}

// One rank until it next waits, or one piece of a daemon's background work, in any order that threads could
// take.
void Cluster::step() {
  if (random_() % 2 == 0 && step_a_rank()) return;
  const bool is_idle =
      std::ranges::none_of(ranks_, [](const auto& rank) { return rank->thread.can_run(); }) &&
      std::ranges::all_of(daemons_, [](const auto& each) { return each->queue.empty(); });
  step_daemon(random_() % daemons_.size(), is_idle);
  if (rank_failure_) std::rethrow_exception(std::exchange(rank_failure_, nullptr));
}

bool Cluster::step_a_rank() {
  std::vector<Rank*> runnable;
  for (const auto& rank : ranks_) {
    if (rank->thread.can_run()) runnable.push_back(rank.get());
  }
  if (!runnable.empty()) runnable[random_() % runnable.size()]->thread.run();
  return !runnable.empty();
}

void Cluster::sleep(double seconds) {
  now_s_ += seconds;
  if (rank_failure_) return;
  try {
    const bool is_in_a_call =
        std::ranges::any_of(ranks_, [](const auto& rank) { return rank->thread.is_busy(); });
    if (is_in_a_call && sleeps_per_kill > 0 && random_() % sleeps_per_kill == 0)
      fail(ErrorCode::io, "killed");
    step_a_rank();
  } catch (const std::exception&) {
    rank_failure_ = std::current_exception();
    for (const auto& rank : ranks_) {
      if (rank->session != nullptr) rank->session->hang_up();
    }
  }
}

void Cluster::step_daemon(std::size_t node, bool is_idle) {
  if (daemons_[node]->process->dead) start_daemon(node);
  SimulatedDaemon& daemon = *daemons_[node];
  now_s_ += is_idle ? 0.1 : 0.001;
  for (const auto& rank : ranks_) {
    if (rank->node == node && rank->session != nullptr) rank->session->advance();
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

void Cluster::run_until(const std::function<bool()>& done, const char* what) {
  for (const double start_s = now_s_; has_power() && !done(); step()) {
    if (now_s_ - start_s > kStuckAfter_s) violated("stuck waiting for ", what);
  }
}

bool Cluster::on_ranks(const char* what, const std::function<void(Rank&)>& task, std::size_t count) {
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
    // Only the daemons' disks fail, so nothing else may go wrong for a client.
    if (error.code() != ErrorCode::io && error.code() != ErrorCode::busy &&
        error.code() != ErrorCode::not_found)
      violated("a client failed: ", error.what());
    kill_trainers();
  }
  // A task must not outlive what it refers to.
  if (!has_power() || std::ranges::any_of(ranks_, [](const auto& rank) { return rank->thread.is_busy(); }))
    kill_trainers();
  return has_job();
}

void Cluster::open(Rank& rank) {
  const auto reduce = [&rank, start = reductions_->of(rank.number)](std::span<std::int64_t> values) {
    return [&rank, is_done = start(values)] {
      rank.waits_for_ranks = true;
      rank.thread.wait_until(is_done);
      rank.waits_for_ranks = false;
      return true;
    };
  };
  const auto size = static_cast<std::uint32_t>(ranks_.size());
  const auto on_warning = [](const std::string& text) {
    if (text.find("damaged") != std::string::npos) violated("a client warned: ", text);
  };
  const auto on_committed = [this](const protocol::Committed& committed) {
    model_.on_acknowledged(Record::parse(committed.record, "the answer").id, committed.promoted);
  };
  rank.client = join_attempt(
      volume.mount(volume.start_process(listings_lag_)), Group(rank.number, size, reduce, {}),
      {.path = "/simulated",
       .settings = "null",
       .rank = rank.number,
       .world_size = size,
       .process = next_process()},
      {.on_warning = on_warning}, [&](protocol::Open request) {
        return std::make_unique<SimulatedSession>(
            std::move(request), SimulatedSession::Surroundings{daemons_[rank.node], rank.thread, now_s_,
                                                               on_committed, rank.session});
      });
}

void Cluster::start_job(std::uint32_t world_size) {
  std::vector<std::optional<Restored>> restored(world_size);
  const auto start = [&](Rank& rank) {
    open(rank);
    restored[rank.number] = rank.client->restore(nullptr, {});
  };
  for (const double start_s = now_s_; has_power(); now_s_ += 1) {
    if (now_s_ - start_s > kStuckAfter_s) violated("the run cannot be opened");
    kill_trainers();
    reductions_.emplace(world_size);
    const std::size_t first_node = random_() % daemons_.size();
    for (std::uint32_t rank = 0; rank < world_size; ++rank)
      ranks_.emplace_back(new Rank{rank, (first_node + rank) % daemons_.size()});
    const Model told_before = model_;
    if (!on_ranks("the run to be opened", start)) continue;
    told_before.check_restore(restored);
    step_ = static_cast<std::int64_t>(random_() % 10);
    return;
  }
}

void Cluster::capture(Cause cause, std::uint32_t ranks) {
  if (!has_job()) return;
  step_ = cause == Cause::scheduled ? (step_ / kScheduledEvery + 1) * kScheduledEvery : step_ + 1;
  const auto size = static_cast<std::uint32_t>(ranks_.size());
  const std::int64_t serial = model_.offer(step_, size, ranks >= size);
  const auto save_on = [&](Rank& rank) {
    rank.client->save(step_, Model::state_of(serial, rank.number, size),
                      {.persist = cause == Cause::demanded}, {});
  };
  if (!on_ranks("a save", save_on, ranks) || cause != Cause::requested) return;
  // As `ckpt persist` on one node, whose daemon has to ask the other.
  SimulatedDaemon& daemon = *daemons_[ranks_[0]->node];
  if (!daemon.process->dead) daemon.node->handle(std::make_shared<Nobody>(), {1, protocol::Persist{}});
}

void Cluster::flush() {
  on_ranks("a flush", [](Rank& rank) {
    for (int tries = 0; tries < 1000; ++tries) {
      try {
        return rank.client->flush({});
      } catch (const Error&) {
        continue;
      }
    }
    violated("a flush keeps failing");
  });
}

void Cluster::close_job(Closing how) {
  on_ranks("a close", [how](Rank& rank) { rank.client->close(how); });
  kill_trainers();
}

void Cluster::kill_trainers() {
  for (const auto& rank : ranks_) {
    if (rank->session != nullptr) rank->session->hang_up();
  }
  ranks_.clear();
}

void Cluster::lose_node(std::size_t node) {
  daemons_[node]->process->dead = true;
  kill_trainers();
}

void Cluster::drain() {
  kill_trainers();
  run_until(
      [this] {
        return std::ranges::all_of(
            daemons_, [](const auto& daemon) { return daemon->node->is_idle() && daemon->queue.empty(); });
      },
      "the daemons to finish");
}

void Cluster::prune(std::size_t keep_last) {
  drain();
  try {
    Archive archive(volume.mount());
    if (!has_power()) return;
    auto access = archive.lock(1);
    const auto ids = access.plan({.keep_last = keep_last});
    model_.on_pruned(ids);
    access.remove(ids);
    Pacer pacer;
    access.sweep(pacer);
  } catch (const SystemError&) {
    return;  // the user sees the error, and may try again
  }
}

void Cluster::import_state() {
  drain();
  if (!has_power()) return;
  now_s_ += kLeaseLapse_s + 1;
  const exchange::ImportHost host{volume.mount(), next_process(), [this] { return now_s_; }};
  const CheckpointId id{newest_attempt(*host.disk) + 1, static_cast<std::int64_t>(random_() % 10)};
  const Value state = Model::state_of(model_.offer(id.step, 1, true), 0, 1);
  exchange::Source source{.format = "simulated", .origin = "/source", .tree = state};
  for (auto& [name, value] : source.tree.as_dict()) {
    if (!value.is(Value::Kind::tensor)) continue;
    Tensor in_memory = value.as_tensor();
    in_memory.owner.reset();  // with one, it would be looked for in the source's files
    value = std::move(in_memory);
  }
  try {
    exchange::import_source(
        host.disk->root(), source, {.step = id.step, .under = ""}, [](auto, auto) {}, host);
    model_.on_acknowledged(id, true);
  } catch (const SystemError&) {
    return;  // the user sees the error, and may try again
  }
}

void Cluster::check_is_tidy() {
  check();
  const auto disk = volume.mount();
  model_.check_last_save_is_newest(*disk);
  for (const auto& daemon : daemons_) {
    daemon->node->handle(std::make_shared<Nobody>(), {1, protocol::Release{}});
    if (daemon->node->status().at("memory_reserved").as_int() != 0) violated("a ring's memory is not freed");
  }
  if (listings_lag_) return;  // a deleter removes only what it can see
  for (const std::string& path : verify_run(*disk).leftovers) violated(path, " is left over");
}

}  // namespace ckptd::test
