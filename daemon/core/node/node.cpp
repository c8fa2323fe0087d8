#include "daemon/core/node/node.hpp"

#include <algorithm>

#include "common/state/json.hpp"

namespace ckptd {
namespace {

// Persists each run's newest snapshot, and calls back once, with the last failure if there was any.
void persist_all(const std::vector<Run*>& runs, Cause cause, Run::Until until, const OnSettled& on_settled) {
  struct Countdown {
    std::size_t left;
    std::optional<protocol::Failure> failure;
  };
  const auto countdown = std::make_shared<Countdown>(Countdown{runs.size() + 1});
  const auto count = [countdown, on_settled](const std::optional<protocol::Failure>& failure) {
    if (failure) countdown->failure = failure;
    if (--countdown->left == 0) on_settled(countdown->failure);
  };
  for (Run* run : runs) run->when_settled(run->owe_newest(cause), until, count);
  count(std::nullopt);
}

}  // namespace

Node::Node(Services services, Config config, std::uint64_t memory_bytes) : services_(std::move(services)) {
  reconfigure(std::move(config), memory_bytes);
}

void Node::reconfigure(Config config, std::uint64_t memory_bytes) {
  config_ = std::move(config);
  budget_.configure(config_.daemon, memory_bytes);
  scheduler_.configure(config_.daemon);
  for (Run* run : runs_.all()) run->reconfigure(config_);
  all_are_touched_ = true;
}

void Node::recover(KeptRing kept) {
  runs_.recover(std::move(kept), config_);
  all_are_touched_ = true;
}

void Node::stop(bool force) {
  shutdown_.begin(force || shutdown_.is_forced());
  all_are_touched_ = true;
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
  if (auto* request = std::get_if<Open>(&body)) {
    if (is_stopping()) return reply(Retry{"the daemon is stopping"});
    return opener_.open(std::move(*request), std::move(message.fds), config_, reply);
  }
  if (const auto* request = std::get_if<Inquire>(&body)) {
    Config config = config_;
    apply_config(config, request->config_text, request->config_name, ConfigScope::run);
    return reply(Introduced{services_.node_id, services_.host_id, config.client.peers});
  }
  if (followers_.handle(message, reply)) return;
  Run* run = runs_.owned_by(*reply.peer);
  if (run != nullptr) runs_.touch(*run);
  if (std::holds_alternative<Wake>(body)) return;  // `advance` follows each event
  if (std::holds_alternative<Status>(body)) return reply(Done{to_json(status())});
  if (std::holds_alternative<Persist>(body)) {
    all_are_touched_ = true;
    const auto runs = runs_named_by(message);
    if (runs.empty() && !message.fds.empty())
      fail(ErrorCode::not_found, "the daemon holds no snapshot of that run");
    return persist_all(runs, Cause::requested, Run::Until::durable, reply.when_settled());
  }
  if (std::holds_alternative<Release>(body)) {
    all_are_touched_ = true;
    for (Run* named : runs_named_by(message)) named->free_ring();
    return reply(Done{});
  }
  if (const auto* request = std::get_if<Stop>(&body)) return stop_when_persisted(request->force, reply);

  if (run == nullptr || !run->is_open()) fail(ErrorCode::invalid_argument, "this connection has no open run");
  if (const auto* request = std::get_if<Reserve>(&body))
    return run->reserve(*request, budget_.make_room(*run, request->demand), reply);
  if (std::holds_alternative<TakeSeat>(body)) return neighbours_.seat(*run, reply);
  if (const auto* request = std::get_if<Borrow>(&body)) return neighbours_.lend(*run, *request, reply);
  if (const auto* request = std::get_if<ListHoldings>(&body)) return reply(neighbours_.list(*run, *request));
  if (const auto* request = std::get_if<Forget>(&body)) {
    neighbours_.forget(*run, *request);
    return reply(Done{});
  }
  run->handle(body, reply);
}

// The ranks of the run whose directory is attached, or all runs when none is.
std::vector<Run*> Node::runs_named_by(const protocol::Message& message) const {
  return message.fds.empty() ? runs_.all() : runs_.in(DirectoryId::of(message.fds[0].get()));
}

// A daemon that cannot write holds the only copy of a snapshot, so it stays unless it is forced.
void Node::stop_when_persisted(bool force, const Reply& reply) {
  all_are_touched_ = true;
  persist_all(runs_.all(), Cause::daemon_stopping, Run::Until::delivered,
              [this, force, reply](const std::optional<protocol::Failure>& failure) {
                if (failure && !force) return reply(*failure);
                shutdown_.begin(force);
                all_are_touched_ = true;
                reply(protocol::Done{});
              });
}

void Node::on_gone(const Peer& peer) {
  followers_.on_gone(peer);
  Run* run = runs_.owned_by(peer);
  if (run == nullptr) return;
  runs_.touch(*run);
  run->detach(true);
}

void Node::on_tick() {
  write_progress_ = 0;
  for (const Run* run : runs_.all()) write_progress_ += run->write_progress();
  budget_.expire_rings();
  followers_.on_tick();
  runs_.touch_next();
  all_are_touched_ = all_are_touched_ || is_stopping();
}

void Node::advance() {
  if (!all_are_touched_) advance_runs(runs_.take_touched(), {});
  // A shutdown goes on to its next stage when the writes are over.
  if (all_are_touched_ || (is_stopping() && scheduler_.is_idle())) advance_all();
}

void Node::advance_all() {
  if (is_stopping()) shutdown_.advance();
  const auto paused = runs_.recovering();
  all_are_touched_ = !paused.empty();  // any event may end the pause
  runs_.take_touched();
  advance_runs(runs_.all(), paused);
}

void Node::advance_runs(const std::vector<Run*>& runs, const std::set<DirectoryId>& paused) {
  followers_.on_news_of(runs);
  for (Run* run : runs) {
    const bool is_paused = paused.contains(run->directory());
    if (!is_paused) run->advance(is_stopping());
    scheduler_.update(*run, is_paused);
  }
  opener_.advance(is_forced());
  scheduler_.start_writes();
  for (Run* run : runs) {
    run->publish_progress(write_progress_);
    if (!run->is_idle() || !run->ring().is_empty() || run->is_working()) continue;
    shutdown_.forget(*run);
    scheduler_.forget(*run);
    runs_.erase(*run);
  }
}

bool Node::is_idle() const {
  const auto runs = runs_.all();
  return !opener_.is_working() && std::all_of(runs.begin(), runs.end(), [](const Run* run) {
    return run->is_idle() && !run->owes_uploads();
  });
}

bool Node::has_unwritten() const {
  const auto runs = runs_.all();
  return std::any_of(runs.begin(), runs.end(), [](const Run* run) {
    return !run->has_trainer() && run->owes(UINT64_MAX, Run::Until::delivered);
  });
}

Value Node::status() const {
  List runs;
  List copies;
  std::uint64_t progress = 0;
  for (const Run* run : runs_.all()) {
    if (auto status = run->status()) (run->is_copy() ? copies : runs).push_back(std::move(*status));
    progress += run->progress();
  }
  Value status = services_.about();
  status["memory_budget"] = budget_.budget_bytes();
  status["memory_reserved"] = budget_.reserved_bytes();
  status["memory_available"] = services_.available_memory_bytes();
  status["progress"] = progress;
  status["runs"] = std::move(runs);
  status["peer_copies"] = std::move(copies);
  return status;
}

}  // namespace ckptd
