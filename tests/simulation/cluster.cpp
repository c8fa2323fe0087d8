#include "tests/simulation/cluster.hpp"

#include <algorithm>

#include "exchange/import.hpp"
#include "store/format/attempt.hpp"
#include "store/history/archive.hpp"
#include "store/history/verify.hpp"

namespace ckptd::test {
namespace {

constexpr std::int64_t kScheduledEvery = 1000;

}  // namespace

Cluster::Cluster(std::uint64_t seed, bool listings_lag, std::array<Memory, 2> memory)
    : Machines(seed, 2), volume(seed), listings_lag_(listings_lag), memory_(memory) {
  power_on();
}

Cluster::~Cluster() {
  volume.intercept = nullptr;
  volume.cut_power();
  kill_trainers();
  daemons_.clear();
}

void Cluster::power_on() {
  kill_trainers();
  power_ = volume.start_process();
  for (std::size_t node = 0; node < daemons_.size(); ++node) start_daemon(node);
}

Config Cluster::config_of(std::size_t node) const {
  Config config;
  config.retention.keep_last = Model::kKeepLast;
  config.client.schedule.stages = {{kScheduledEvery}};
  config.interval.mode = IntervalConfig::Mode::off;
  config.write.compression = Compression::max;
  if (memory_[node] == Memory::one_slot) config.slots = 1;
  if (memory_[node] == Memory::none) config.daemon.memory_bytes = kKiB;
  return config;
}

void Cluster::start_job(std::uint32_t world_size) {
  std::vector<std::optional<Restored>> restored(world_size);
  const auto on_warning = [](const std::string& text) {
    if (text.find("damaged") != std::string::npos) violated("a client warned: ", text);
  };
  const auto on_committed = [this](const protocol::Committed& committed) {
    model_.on_acknowledged(Record::parse(committed.record, "the answer").id, committed.promoted);
  };
  bool starts_over = false;
  const auto start = [&](Rank& rank) {
    open(rank, {.fresh = starts_over, .on_warning = on_warning}, on_committed);
    try {
      restored[rank.number] = starts_over ? std::nullopt : rank.client->restore(nullptr, {});
    } catch (const Error& error) {
      starts_over = says_state_is_lost(error);
      throw;
    }
  };
  for (const double start_s = now_s_; has_power(); now_s_ += 1) {
    if (now_s_ - start_s > kStuckAfter_s) violated("the run cannot be opened");
    std::vector<std::size_t> nodes{random_() % daemons_.size()};
    while (nodes.size() < world_size) nodes.push_back((nodes.back() + 1) % daemons_.size());
    launch(nodes);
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
    rank.client->save(step_, model_.state_of(serial, rank.number, size),
                      {.persist = cause == Cause::demanded}, {});
  };
  if (!on_ranks("a save", save_on, ranks) || cause != Cause::requested) return;
  // As `ckpt persist` on one node, whose daemon has to ask the other.
  tell_daemon(ranks_[0]->node, protocol::Persist{});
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

void Cluster::lose_node(std::size_t node) {
  daemons_[node]->process->dead = true;
  kill_trainers();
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
  const Value state = model_.state_of(model_.offer(id.step, 1, true), 0, 1);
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
  for (std::size_t node = 0; node < daemons_.size(); ++node) {
    tell_daemon(node, protocol::Release{});
    if (daemons_[node]->node->status().at("memory_reserved").as_int() != 0)
      violated("a ring's memory is not freed");
  }
  if (listings_lag_) return;  // a deleter removes only what it can see
  for (const std::string& path : verify_run(*disk).leftovers) violated(path, " is left over");
}

}  // namespace ckptd::test
