#include "daemon/core/node/node.hpp"

#include <algorithm>
#include <filesystem>

#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "daemon/core/base/log.hpp"

namespace ckptd {
namespace {

using Until = Persister::Until;

constexpr std::uint64_t kSlotUnit = 64 * kKiB;

// A ring belongs to a run's UUID and directory, so that a deleted or copied run never inherits one.
std::uint64_t ring_key(const Opening& opening) {
  const std::uint64_t run = HashBits()(
      hash_of(cat(opening.file.uuid, ':', opening.directory.device, ':', opening.directory.inode)));
  return run / limits::kRanks * limits::kRanks + opening.request.rank;  // a run's ranks are served in order
}

std::string directory_name(const std::string& path) {
  const auto normal = std::filesystem::path(path).lexically_normal();
  return normal.has_filename() ? normal.filename() : normal.parent_path().filename();
}

Persister::Outcome answer(const Reply& reply) {
  return [reply](const std::optional<protocol::Failure>& failure) {
    failure ? reply(*failure) : reply(protocol::Done{});
  };
}

}  // namespace

Node::Node(Services services, Config config, std::uint64_t memory_bytes) : services_(std::move(services)) {
  reconfigure(std::move(config), memory_bytes);
}

void Node::reconfigure(Config config, std::uint64_t memory_bytes) {
  config_ = std::move(config);
  memory_bytes_ = memory_bytes;
  budget_bytes_ = config_.daemon.budget_bytes(memory_bytes);
  share_.cap.set_rate(config_.daemon.max_write_rate);
  for (const auto& [key, run] : runs_) {
    Config& old = run->persister.target.config;
    Config fresh = config_of_known(run->request());
    std::tie(fresh.slots, fresh.client, fresh.disk, fresh.remote.url) =
        std::tie(old.slots, old.client, old.disk, old.remote.url);
    old = std::move(fresh);
  }
}

Run* Node::run_of(const Peer& peer) const {
  for (const auto& [key, run] : runs_) {
    if (run->is_owned_by(peer)) return run.get();
  }
  return nullptr;
}

std::vector<Run*> Node::runs_in(const std::vector<Fd>& directory) const {
  std::vector<Run*> found;
  for (const auto& [key, run] : runs_) {
    if (directory.empty() || run->directory() == DirectoryId::of(directory[0].get()))
      found.push_back(run.get());
  }
  return found;
}

void Node::handle(const std::shared_ptr<Peer>& peer, protocol::Message message) {
  const Reply reply{peer, message.request};
  try {
    dispatch(std::move(message), reply);
  } catch (const std::exception&) {
    reply(protocol::failure_from(std::current_exception()));
  }
}

void Node::dispatch(protocol::Message message, const Reply& reply) {
  using namespace protocol;
  Body& body = message.body;
  if (auto* request = std::get_if<Open>(&body))
    return open(std::move(*request), std::move(message.fds), reply);
  if (std::holds_alternative<Wake>(body)) return;
  if (std::holds_alternative<Status>(body)) return reply(Done{to_json(status())});
  if (std::holds_alternative<Persist>(body)) {
    const auto runs = runs_in(message.fds);
    if (runs.empty() && !message.fds.empty())
      fail(ErrorCode::not_found, "the daemon holds no snapshot of that run");
    return persist(runs, Cause::requested, answer(reply));
  }
  if (std::holds_alternative<Release>(body)) {
    for (Run* run : runs_in(message.fds)) {
      if (run->is_idle()) run->ring.shrink(false);
    }
    return reply(Done{});
  }
  if (const auto* request = std::get_if<Stop>(&body)) {
    // A daemon that cannot write holds the only copy of a snapshot, so it stays unless it is forced.
    return persist(runs_in({}), Cause::daemon_stopping,
                   [this, reply, force = request->force](const auto& failure) {
                     if (failure && !force) return reply(*failure);
                     stopping_ = true;
                     forced_ = force;
                     reply(Done{});
                   });
  }

  Run* run = run_of(*reply.peer);
  if (run == nullptr || !run->is_open()) fail(ErrorCode::invalid_argument, "this connection has no open run");
  if (const auto* reservation = std::get_if<Reserve>(&body)) {
    run->ring.place_on(reservation->numa_node);
    reserve(*run, reservation->slot_bytes);
    run->announce_ring();
    return reply(Done{});
  }
  if (const auto* flush = std::get_if<Flush>(&body))
    return run->persister.when_settled(flush->sequence,
                                       flush->unless_stalled ? Until::stalled
                                       : flush->tidy         ? Until::tidy
                                                             : Until::durable,
                                       answer(reply));
  if (const auto* begin = std::get_if<Begin>(&body)) return run->begin(*begin, reply);
  if (const auto* damaged = std::get_if<Damaged>(&body)) return run->record_damage(*damaged, reply);
  if (const auto* removal = std::get_if<Remove>(&body)) {
    run->persister.remove(removal->ids);
    return reply(Done{});
  }
  if (const auto* fetch = std::get_if<Fetch>(&body)) return run->mirror.fetch(*fetch, reply);
  if (const auto* upload = std::get_if<Upload>(&body)) return run->upload(*upload, reply);
  if (const auto* close = std::get_if<Close>(&body)) return run->close(*close, reply);
  fail(ErrorCode::invalid_argument, "that message is not a request");
}

void Node::open(protocol::Open request, std::vector<Fd> fds, const Reply& reply) {
  if (stopping_) return reply(protocol::Retry{"the daemon is stopping"});
  const std::size_t leading = request.has_pidfd ? 2 : 1;
  if (fds.size() < leading) fail(ErrorCode::invalid_argument, "the request lacks the run's directory");
  if (owns_run(*reply.peer) || opening_.contains(reply.peer.get())) {
    fail(ErrorCode::invalid_argument, "this connection already has a run");
  }
  if (request.rank >= request.world_size || request.world_size > limits::kRanks ||
      request.join.has_value() != (request.rank > 0))
    fail(ErrorCode::invalid_argument, "there is no rank ", request.rank, " in a job of ", request.world_size);
  if (request.run_id.size() > limits::kKeyBytes || request.path.size() > limits::kKeyBytes) {
    fail(ErrorCode::invalid_argument, "the run's id or path is longer than ", limits::kKeyBytes, " bytes");
  }
  bounded_json(from_json(request.settings), "settings");
  auto opening = std::make_shared<Opening>(Opening{std::move(request), config_});
  apply_config(opening->config, opening->request.config_text, opening->request.config_name, ConfigScope::run);
  opening->config.disk.umask = opening->request.umask;
  // A trainer that connects again must get its ring back, whatever has become of the remote.
  if (!opening->config.remote.url.empty() && opening->request.rank == 0 && !opening->request.resume) {
    remote::check_run_id(opening->request.run_id);
    opening->monitor = greeter_.watch(reply.peer);
  }
  opening->directory_fd = std::make_shared<const Fd>(duplicate(fds[0].get()));
  if (opening->request.has_pidfd) opening->pidfd = std::make_shared<const Fd>(duplicate(fds[1].get()));
  opening->disk = services_.open_disk(std::move(fds[0]), opening->request.path, opening->config.disk);
  reply.peer->watch(opening->request.process, opening->request.has_pidfd ? std::move(fds[1]) : Fd());
  opening->slots.assign(std::make_move_iterator(fds.begin() + static_cast<std::ptrdiff_t>(leading)),
                        std::make_move_iterator(fds.end()));

  opening_.insert(reply.peer.get());
  const auto identify = [opening, wall_s = services_.wall_s] {
    const protocol::Open& asked = opening->request;
    opening->directory = opening->disk->identity();
    opening->disk->make_queue(
        1);  // a back end that is demanded but missing fails here, not at the first write
    if (opening->monitor && !RunFile::read(*opening->disk)) opening->read_remote();
    opening->file = RunFile::read_or_create(*opening->disk,
                                            asked.run_id.empty() ? directory_name(asked.path) : asked.run_id,
                                            opening->config.retention, wall_s());
  };
  services_.background(identify, [this, opening, reply](const std::exception_ptr& error) {
    opening_.erase(reply.peer.get());
    try {
      if (error) std::rethrow_exception(error);
      if (recovering().contains(opening->directory))
        return reply(protocol::Retry{"the daemon is recovering its ring"});
      const std::uint64_t key = ring_key(*opening);
      auto& run = runs_[key];
      if (!run) run = std::make_unique<Run>(services_, share_, key, opening->directory);
      run->attach(std::move(*opening), reply);
      if (reply.peer->is_gone()) run->detach(true);
    } catch (const std::exception&) {
      reply(protocol::failure_from(std::current_exception()));
    }
  });
}

void Node::on_gone(const Peer& peer) {
  if (Run* run = run_of(peer)) run->detach(true);
}

std::uint64_t Node::charged_bytes() const {
  std::uint64_t total = 0;
  for (const auto& [key, run] : runs_) total += run->ring.charge();
  return total;
}

// Frees the rings of departed jobs, longest gone first, if that makes room.
bool Node::try_grant(Run& run, std::uint32_t slots, std::uint64_t slot_bytes) {
  const std::uint64_t cost = run.ring.cost(slots, slot_bytes);
  std::uint64_t others = 0;
  std::uint64_t promised = 0;
  std::vector<Run*> idle;
  for (const auto& [key, other] : runs_) {
    if (other.get() == &run) continue;
    others += other->ring.charge();
    if (other->is_owned()) promised += other->ring.charge() - other->ring.resident_bytes();
    if (other->is_idle()) idle.push_back(other.get());
  }
  std::sort(idle.begin(), idle.end(), [](Run* a, Run* b) { return a->idle_since_s() < b->idle_since_s(); });
  // The budget is a cap, not a promise that the memory is there.
  std::uint64_t available = services_.available_memory_bytes() + run.ring.resident_bytes();
  const auto fits = [&] {
    return others + cost <= budget_bytes_ &&
           (cost <= run.ring.resident_bytes() || cost + promised <= available);
  };
  std::size_t evicted = 0;
  for (; !fits() && evicted < idle.size(); ++evicted) {
    others -= idle[evicted]->ring.charge();
    available += idle[evicted]->ring.resident_bytes();
  }
  if (!fits()) return false;
  for (std::size_t i = 0; i < evicted; ++i) idle[i]->ring.shrink(false);
  run.ring.grant(slots, slot_bytes);
  return true;
}

void Node::reserve(Run& run, std::uint64_t need_bytes) {
  if (need_bytes > 2 * limits::kStateBytes)
    fail(ErrorCode::invalid_argument, "the state is over the limit of ", format_bytes(limits::kStateBytes));
  const std::uint64_t current = run.ring.slot_bytes();
  if (run.ring.granted_slots() > 0 && current >= need_bytes) return;
  const std::uint64_t tight = round_up(std::max<std::uint64_t>(need_bytes, 1), kSlotUnit);
  // Some room spares a state that grows a little the cost of new slots.
  const std::uint64_t roomy = round_up(need_bytes + need_bytes / 32 + kSlotUnit, kSlotUnit);
  const bool reusable = current >= need_bytes && current <= 2 * roomy;
  // Spare slots must leave room for the job's other ranks on this node, which will ask for about as much.
  std::uint64_t asking = 1;
  std::uint64_t taken = 0;
  for (const auto& [key, other] : runs_) {
    if (other.get() == &run || other->is_idle()) continue;
    const bool sibling = other->directory() == run.directory() && other->ring.granted_slots() == 0;
    sibling ? ++asking : taken += other->ring.charge();
  }
  for (std::uint32_t slots = run.persister.target.config.slots; slots >= 2; --slots) {
    if (slots > 2 && asking > 1 && taken + asking * slots * roomy > budget_bytes_) continue;
    if (try_grant(run, slots, reusable ? current : roomy) || try_grant(run, slots, tight)) return;
  }
  refuse_reservation(run, tight);
}

void Node::refuse_reservation(const Run& run, std::uint64_t slot_bytes) const {
  const std::uint64_t cost = run.ring.cost(2, slot_bytes);
  const std::string what = cat("cannot reserve ", format_bytes(cost), " for ", run.label(), " (2 slots of ",
                               format_bytes(slot_bytes), "): ");
  std::uint64_t others = 0;
  std::string holders;
  for (const auto& [key, other] : runs_) {
    if (other.get() == &run || other->is_idle() || other->ring.charge() == 0) continue;
    others += other->ring.charge();
    holders += cat(holders.empty() ? ", of which " : " and ", other->label(), " holds ",
                   format_bytes(other->ring.charge()));
  }
  if (others + cost <= budget_bytes_) {
    fail(ErrorCode::out_of_memory, what, "only ", format_bytes(services_.available_memory_bytes()),
         " of memory is free. Free some, raise the job's memory limit, or save less");
  }
  fail(ErrorCode::out_of_memory, what, "memory_budget is ", format_bytes(budget_bytes_), holders,
       ". Raise daemon.memory_budget, or save less");
}

void Node::persist(const std::vector<Run*>& runs, Cause cause, const Persister::Outcome& outcome) {
  struct Tally {
    std::size_t left;
    std::optional<protocol::Failure> failure;
  };
  const auto tally = std::make_shared<Tally>(Tally{runs.size() + 1});
  const auto count = [tally, outcome](const std::optional<protocol::Failure>& failure) {
    if (failure) tally->failure = failure;
    if (--tally->left == 0) outcome(tally->failure);
  };
  const Until until = cause == Cause::daemon_stopping ? Until::delivered : Until::durable;
  for (Run* run : runs) run->persister.when_settled(run->persist_newest(cause), until, count);
  count(std::nullopt);
}

void Node::stop(bool force) {
  stopping_ = true;
  forced_ = forced_ || force;
}

// A trainer that outlives the daemon keeps what it captures later, and hands it to the next one.
std::uint64_t Node::owed_at_stop(const Run& run) const {
  const auto found = newest_at_stop_.find(&run);
  return found != newest_at_stop_.end() && run.is_owned() ? found->second : UINT64_MAX;
}

std::uint64_t Node::owed_limit(const Run& run) const {
  const auto stuck = [](const auto& item) {
    return (item.second->persister.failure() && item.second->persister.owes()) ||
           item.second->mirror.is_leaving();
  };
  // While a failing disk or a last upload keeps the daemon from exiting, all runs are served as usual.
  if (stopping_ && !forced_ && std::any_of(runs_.begin(), runs_.end(), stuck)) return UINT64_MAX;
  return owed_at_stop(run);
}

void Node::start_writes() {
  const auto paused = recovering();
  std::size_t writing = 0;
  std::vector<std::tuple<bool, double, std::uint64_t, Run*>> waiting;
  for (const auto& [key, run] : runs_) {
    writing += run->persister.is_writing() ? 1 : 0;
    if (run->persister.next() && !paused.contains(run->directory()) &&
        run->persister.owes(owed_limit(*run)) && !(forced_ && run->persister.failure())) {
      waiting.emplace_back(!run->persister.is_urgent(), run->persister.last_turn_at_s(), key, run.get());
    }
  }
  std::sort(waiting.begin(), waiting.end());
  for (const auto& [ordinary, last_turn_at_s, key, run] : waiting) {
    if (writing++ >= config_.daemon.concurrent_writes + (ordinary ? 0 : 1)) break;
    if (const auto snapshot = run->persister.next()) run->persister.start(*snapshot);
  }
}

// Memory that runs short takes one ring a second, the longest unused first.
void Node::expire_rings() {
  const double now_s = services_.now_s();
  const auto expire = [](Run& run) {
    run.persister.give_up_superseded();
    if (run.is_idle()) run.ring.shrink(false);
  };
  std::vector<Run*> departed;
  for (const auto& [key, run] : runs_) {
    if (run->is_owned()) continue;
    if (now_s - run->idle_since_s() > config_.daemon.ring_lifetime_s) expire(*run);
    if (run->ring.size() > 0) departed.push_back(run.get());
  }
  if (departed.empty() || now_s - memory_checked_at_s_ < 1) return;
  memory_checked_at_s_ = now_s;
  const std::uint64_t available = services_.available_memory_bytes();
  if (static_cast<double>(available) >= config_.daemon.min_free_share * static_cast<double>(memory_bytes_))
    return;
  std::sort(departed.begin(), departed.end(),
            [](Run* a, Run* b) { return a->idle_since_s() < b->idle_since_s(); });
  for (Run* run : departed) {
    expire(*run);
    if (run->ring.size() == 0)
      return log::info(run->label(), ": freed its ring, since only ", format_bytes(available),
                       " of memory is free");
  }
}

void Node::advance_stop() {
  std::set<DirectoryId> unsettled = recovering();
  for (const auto& [key, run] : runs_) {
    if (!newest_at_stop_.contains(run.get()))
      newest_at_stop_[run.get()] = run->persist_newest(Cause::daemon_stopping);
    if (forced_) run->mirror.abandon();
    run->persister.joint.uploads_commit = run->mirror.is_on() && !run->mirror.has_left();
    if (run->persister.owes(owed_at_stop(*run), Until::delivered)) unsettled.insert(run->directory());
  }
  for (const auto& [key, run] : runs_) {
    if (run->mirror.has_left() || unsettled.contains(run->directory())) continue;
    if (run->mirror.is_on() && run->persister.owes(owed_at_stop(*run))) {
      log::error(run->label(),
                 ": stopped waiting for the other ranks. If they commit its last snapshot later, "
                 "opening the run or `ckpt push` uploads it");
    }
    run->mirror.leave();
  }
}

void Node::advance() {
  if (stopping_) advance_stop();
  const auto paused = recovering();
  std::uint64_t progress = 0;
  for (const auto& [key, run] : runs_) {
    if (!paused.contains(run->directory())) run->advance(stopping_);
    progress += run->persister.progress();
  }
  greeter_.advance(services_.now_s(), forced_);
  expire_rings();
  start_writes();
  for (const auto& [key, run] : runs_) run->publish_progress(progress);
  std::erase_if(runs_, [this](const auto& item) {
    const Run& run = *item.second;
    const bool done = run.is_idle() && run.ring.size() == 0 && !run.is_working() && !run.mirror.owes();
    if (done) newest_at_stop_.erase(&run);
    return done;
  });
}

bool Node::may_exit() const {
  return stopping_ && opening_.empty() && std::all_of(runs_.begin(), runs_.end(), [this](const auto& item) {
           const Run& run = *item.second;
           const bool given_up = forced_ && run.persister.failure();
           return newest_at_stop_.contains(&run) && run.mirror.has_left() && !run.is_working() &&
                  !run.mirror.owes() && (given_up || !run.persister.owes(owed_limit(run), Until::delivered));
         });
}

bool Node::is_idle() const {
  return opening_.empty() && std::all_of(runs_.begin(), runs_.end(), [](const auto& item) {
           return item.second->is_idle() && !item.second->mirror.owes();
         });
}

bool Node::has_unwritten() const {
  return std::any_of(runs_.begin(), runs_.end(), [](const auto& item) {
    return !item.second->is_owned() && item.second->persister.owes(UINT64_MAX, Until::delivered);
  });
}

Value Node::status() const {
  List runs;
  std::uint64_t progress = 0;
  for (const auto& [key, run] : runs_) {
    if (run->persister.target.disk) runs.push_back(run->status());
    progress += run->persister.progress() + run->persister.joint.progress() + run->mirror.progress();
  }
  Value status = services_.about();
  status["memory_budget"] = budget_bytes_;
  status["memory_reserved"] = charged_bytes();
  status["memory_available"] = services_.available_memory_bytes();
  status["progress"] = progress;
  status["runs"] = std::move(runs);
  return status;
}

}  // namespace ckptd
