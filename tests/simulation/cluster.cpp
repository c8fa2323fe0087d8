#include "tests/simulation/cluster.hpp"

#include <sys/prctl.h>

#include <algorithm>
#include <cstring>

#include "common/state/boxes.hpp"
#include "common/state/tree_codec.hpp"
#include "daemon/core/base/log.hpp"
#include "exchange/import.hpp"
#include "libclient/restore/restore.hpp"
#include "libclient/session/slot_loan.hpp"
#include "store/format/attempt.hpp"
#include "store/history/verify.hpp"

namespace ckptd::test {
namespace {

constexpr double kPatience_s = 900;
constexpr std::uint64_t kSlotBytes = 64 * kKiB;

template <class... Parts>
[[noreturn]] void violated(const Parts&... parts) {
  throw Violation(cat(parts...));
}

Tensor numbers(std::int64_t count, std::uint32_t seed, std::uint32_t drift) {
  Tensor tensor = Tensor::zeros(DType::uint32, {count});
  std::minstd_rand random(seed + 1);
  for (std::uint32_t& word : tensor.elements<std::uint32_t>()) word = random() + drift;
  return tensor;
}

// Its chunks are referred to, coded as differences, borrowed, and stored raw. No two snapshots are alike.
Value state_of(const CheckpointId& id, std::uint32_t rank, std::uint32_t world_size) {
  const auto mark = static_cast<std::uint32_t>(id.attempt * 37 + id.step);
  constexpr std::int64_t kOwn = 100;
  return Dict{{"frozen", numbers(300, 0, 0)},
              {"drifting", numbers(1100, 1, mark)},
              {"own", shard(numbers(kOwn, 2 + mark * 8 + rank, 0), {kOwn * world_size}, {kOwn * rank})},
              {"id", id.name()}};
}

bool is_same(const Value& a, const Value& b) {
  return std::ranges::equal(a.as_dict(), b.as_dict(), [](const auto& x, const auto& y) {
    if (!x.second.is(Value::Kind::tensor)) return x.second.as_string() == y.second.as_string();
    return std::ranges::equal(x.second.as_tensor().template elements<std::uint32_t>(),
                              y.second.as_tensor().template elements<std::uint32_t>());
  });
}

}  // namespace

struct Cluster::Daemon {
  std::shared_ptr<Volume::Process> process;
  std::optional<Node> node;
  std::deque<std::pair<Work, Completion>> queue;
};

struct Cluster::Trainer {
  // One connection.
  struct Link : Peer {
    explicit Link(Trainer& of) : trainer(&of) {}
    void watch(const ProcessId& /*process*/, Fd /*pidfd*/) override {}
    [[nodiscard]] bool is_gone() const override { return trainer == nullptr; }
    void send(protocol::Message message) override {
      if (trainer != nullptr) trainer->receive(std::move(message));
    }
    Trainer* trainer;
  };

  void receive(protocol::Message message) {
    const bool opened = std::holds_alternative<protocol::Opened>(message.body);
    if (opened || std::holds_alternative<protocol::Ring>(message.body)) {
      slots.clear();
      for (Fd& fd : std::span(message.fds).subspan(opened ? 1 : 0))
        slots.push_back(std::make_shared<Slot>(SharedMemory(std::move(fd))));
    }
    const auto* committed = std::get_if<protocol::Committed>(&message.body);
    if (committed != nullptr && !daemon->dead) {
      bool& regular = cluster.acknowledged_[Record::parse(committed->record, "the answer").id];
      regular = regular || committed->promoted;
    }
    if (message.request != 0) answer = std::move(message.body);
  }

  void disconnect() {
    if (!link) return;
    link->trainer = nullptr;
    if (!daemon->dead) cluster.daemons_[node]->node->on_gone(*link);
    link.reset();
  }

  Cluster& cluster;
  std::size_t node;
  protocol::Open open;
  std::shared_ptr<Link> link;
  std::shared_ptr<Volume::Process> daemon;
  bool is_open = false;
  std::vector<std::shared_ptr<Slot>> slots;
  std::optional<protocol::Body> answer;
};

Cluster::Cluster(std::uint64_t seed, bool listings_lag)
    : volume(seed), random_(seed), listings_lag_(listings_lag) {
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
  witness_ = volume.start_process();
  for (std::size_t node = 0; node < daemons_.size(); ++node) start_daemon(node);
}

void Cluster::start_daemon(std::size_t node) {
  daemons_[node] = std::make_unique<Daemon>();
  Daemon& daemon = *daemons_[node];
  daemon.process = volume.start_process(listings_lag_);
  Services services;
  services.background = [&daemon](Work work, Completion completion) {
    daemon.queue.emplace_back(std::move(work), std::move(completion));
  };
  services.now_s = services.wall_s = [this] { return now_s_; };
  services.sleep_s = [this](double seconds) { now_s_ += seconds; };
  services.open_disk = [this, &daemon](Fd, const std::string&, const DiskOptions&) {
    return volume.mount(daemon.process);
  };
  services.available_memory_bytes = [] { return kGiB; };
  Config config;
  config.retention.keep_last = kKeepLast;
  config.interval.mode = IntervalConfig::Mode::off;
  config.write.compression = Compression::max;
  daemon.node.emplace(std::move(services), std::move(config), kGiB);
}

// One piece of some daemon's background work, in any order that threads could take.
void Cluster::step() {
  const std::size_t node = random_() % daemons_.size();
  if (daemons_[node]->process->dead) start_daemon(node);
  Daemon& daemon = *daemons_[node];
  const bool idle = std::ranges::all_of(daemons_, [](const auto& each) { return each->queue.empty(); });
  now_s_ += idle ? 0.1 : 0.001;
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
  daemon.node->advance();
}

void Cluster::run_until(const std::function<bool()>& done, const char* what) {
  for (const double start_s = now_s_; has_power() && !done(); step()) {
    if (now_s_ - start_s > kPatience_s) violated("stuck waiting for ", what);
  }
}

// Empty when the daemon died first.
std::optional<protocol::Body> Cluster::ask(Trainer& trainer, const protocol::Body& request) {
  protocol::Message message{1, request};
  if (std::holds_alternative<protocol::Open>(request)) {
    message.fds.push_back(open_directory("/"));  // the volume stands in for it
    for (const auto& slot : trainer.slots) message.fds.push_back(duplicate(slot->memory().fd()));
  }
  trainer.answer.reset();
  daemons_[trainer.node]->node->handle(trainer.link, std::move(message));
  const auto needs_daemon = [](const auto& each) { return each->is_open && each->daemon->dead; };
  const bool opening = std::holds_alternative<protocol::Open>(request);
  while (has_power() && !trainer.answer && !trainer.daemon->dead) {
    run_until(
        [&] {
          return trainer.answer || trainer.daemon->dead ||
                 (!opening && std::ranges::any_of(trainers_, needs_daemon));
        },
        "an answer");
    for (const auto& other : trainers_) {
      if (!opening && other.get() != &trainer && needs_daemon(other)) connect(*other);
    }
  }
  return trainer.daemon->dead ? std::nullopt : trainer.answer;
}

bool Cluster::connect(Trainer& trainer) {
  for (const double start_s = now_s_; has_power() && (!trainer.is_open || trainer.daemon->dead);
       now_s_ += 1) {
    if (now_s_ - start_s > kPatience_s) violated("the run cannot be opened");
    trainer.disconnect();
    if (daemons_[trainer.node]->process->dead) start_daemon(trainer.node);
    trainer.daemon = daemons_[trainer.node]->process;
    trainer.link = std::make_shared<Trainer::Link>(trainer);
    const auto answer = ask(trainer, trainer.open);
    const auto* opened = answer ? std::get_if<protocol::Opened>(&*answer) : nullptr;
    trainer.is_open = opened != nullptr;
    if (opened != nullptr) trainer.open.resume = opened->attempt;
  }
  return has_power();
}

// Asks again after a failure, as a patient user would, unless the checkpoint was given up.
std::optional<protocol::Body> Cluster::call(Trainer& trainer, const protocol::Body& request) {
  for (int tries = 0; tries < 1000 && connect(trainer); ++tries) {
    auto answer = ask(trainer, request);
    if (answer && !std::holds_alternative<protocol::Failure>(*answer)) return answer;
  }
  if (has_power()) violated("a request keeps failing");
  return std::nullopt;
}

void Cluster::start_job(std::uint32_t world_size) {
  kill_trainers();
  const std::size_t first_node = random_() % daemons_.size();
  for (std::uint32_t rank = 0; rank < world_size; ++rank) {
    protocol::Open open{.path = "/simulated", .settings = "null", .rank = rank, .world_size = world_size};
    open.process = next_process();
    if (rank > 0) open.join = trainers_[0]->open.resume;
    trainers_.push_back(
        std::make_shared<Trainer>(Trainer{*this, (first_node + rank) % daemons_.size(), open}));
    if (!call(*trainers_.back(), protocol::Begin{})) return;
  }
  step_ = static_cast<std::int64_t>(random_() % 10);
}

void Cluster::go_back() {
  if (!has_job()) return;
  protocol::Begin begin{trainers_[0]->open.resume->number};
  for (const auto& trainer : trainers_) {
    const auto answer = call(*trainer, begin);
    if (!answer) return;
    trainer->open.resume = begin.join = std::get<protocol::Begun>(*answer).attempt;
  }
  step_ /= 2;
}

void Cluster::capture(Cause cause, std::uint32_t ranks) {
  if (!has_job()) return;
  const CheckpointId id{trainers_[0]->open.resume->number, ++step_};
  const bool whole = ranks >= trainers_.size();
  if (whole) captured_[id] = trainers_.size();
  last_id_ = id;
  for (std::size_t rank = 0; rank < std::min<std::size_t>(ranks, trainers_.size()); ++rank)
    fill_slot(*trainers_[rank], id, cause, whole);
}

void Cluster::fill_slot(Trainer& trainer, const CheckpointId& id, Cause cause, bool whole) {
  std::shared_ptr<Slot> slot;
  std::uint64_t newest = 0;
  for (int tries = 0; !slot; ++tries) {
    if (tries > 1000) violated("no slot comes free");
    if (!call(trainer, protocol::Reserve{kSlotBytes})) return;
    const auto essential = floor_and_above(trainer.slots);
    newest = essential.empty() ? 0 : essential.back().state.sequence;
    for (const auto& each : trainer.slots) {
      const SlotState state = each->state();
      const bool is_floor = !essential.empty() && state.holds(essential[0].state.sequence);
      if (!slot && !is_floor && !state.busy() && state.phase != Phase::retired) slot = each;
    }
    if (slot) break;
    step();
    if (!call(trainer, protocol::Flush{newest})) return;
  }
  slot->exchange(slot->state(), {.phase = Phase::writing});
  const Value state = state_of(id, trainer.open.rank, trainer.open.world_size);
  FlatTree flat = flatten(state);
  const std::uint64_t size = place_arrays(flat, 0);
  for (std::size_t i = 0; i < flat.arrays.size(); ++i)
    std::memcpy(&slot->payload()[flat.arrays[i].slot_offset], flat.sources[i]->data,
                flat.arrays[i].size_bytes());
  slot->describe({id, trainer.open.resume->nonce, trainer.open.rank, trainer.open.world_size, now_s_, size},
                 encode(Description{flat.tree, flat.arrays, {}, "null"}));
  slot->exchange({.phase = Phase::writing}, {.phase = Phase::ready,
                                             .owed = cause != Cause::none,
                                             .cause = cause,
                                             .sequence = newest + 1,
                                             .tentative = !whole});
}

void Cluster::flush() {
  for (const auto& trainer : trainers_) call(*trainer, protocol::Flush{UINT64_MAX, true});
}

void Cluster::kill_trainers() {
  for (const auto& trainer : std::exchange(trainers_, {})) trainer->disconnect();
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
    pruned_.insert(ids.begin(), ids.end());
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
  const Value state = state_of(id, 0, 1);
  exchange::Source source{.format = "simulated", .origin = "/source", .tree = state};
  for (auto& [name, value] : source.tree.as_dict()) {
    if (!value.is(Value::Kind::tensor)) continue;
    Tensor in_memory = value.as_tensor();
    in_memory.owner.reset();  // with one, it would be looked for in the source's files
    value = std::move(in_memory);
  }
  captured_[id] = 1;
  try {
    exchange::import_source(
        host.disk->root(), source, {.step = id.step, .under = ""}, [](auto, auto) {}, host);
    acknowledged_[id] = true;
  } catch (const SystemError&) {
    return;  // the user sees the error, and may try again
  }
}

void Cluster::check() {
  const auto disk = volume.mount();
  const Verdict verdict = verify_run(*disk);
  if (!verdict.other_faults.empty()) violated(verdict.other_faults[0]);
  for (const auto& [id, damage] : verdict.damaged)
    violated(id.name(), " is damaged: ", *damage.faults.begin());

  const History history = History::read(*disk);
  for (const auto& [id, entry] : history.entries) {
    const auto captured = captured_.find(id);
    if (captured == captured_.end()) violated(id.name(), " is listed, and not every rank captured it");
    for (std::uint32_t rank = 0; rank < captured->second; ++rank) {
      const Group alone;
      const RestoreContext context{*disk, alone, {rank, captured->second, true}, warn_on_stderr};
      const Restored restored = load_tree(context, nullptr, {.step = entry.record.info(disk->root(), {})});
      if (!is_same(restored.state, state_of(id, rank, captured->second)))
        violated(id.name(), " came back wrong");
    }
  }
  for (const auto& [id, regular] : acknowledged_) {
    if (history.entries.contains(id)) continue;
    const auto newer = history.entries.upper_bound(id);
    const auto newer_regular = std::count_if(newer, history.entries.end(),
                                             [](const auto& item) { return !item.second.temporary(); });
    const bool may_go = !regular || pruned_.contains(id) ||
                        std::cmp_greater_equal(newer_regular, kKeepLast) ||
                        (!pruned_.empty() && id < *pruned_.rbegin());
    if (newer == history.entries.end() || !may_go) violated(id.name(), " was acknowledged, and is lost");
  }
}

void Cluster::check_is_tidy() {
  check();
  const auto disk = volume.mount();
  if (const auto newest = newest_record(*disk); !newest || newest->id != last_id_)
    violated("the last save did not work");
  if (listings_lag_) return;  // a deleter removes only what it can see
  for (const std::string& path : verify_run(*disk).leftovers) violated(path, " is left over");
}

}  // namespace ckptd::test
