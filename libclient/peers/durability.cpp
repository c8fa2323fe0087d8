#include "libclient/peers/durability.hpp"

#include <algorithm>

#include "libclient/peers/job_retention.hpp"
#include "libclient/peers/rebuild.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

void settle(const SlotView& view) {
  view.slot->update([&view](SlotState& state) {
    return state.holds(view.state.sequence) && std::exchange(state.unsettled, false);
  });
}

}  // namespace

void Durability::Poll::add(const Poll& other) {
  if (other.demand && (!demand || other.demand->id < demand->id)) demand = other.demand;
  if (other.demand && other.demand->id == demand->id) {
    Terms& terms = demand->terms;
    if (is_regular(other.demand->terms.cause)) terms.cause = other.demand->terms.cause;
    terms.protect = terms.protect || other.demand->terms.protect;
  }
  written = std::min(written, other.written);
  if (!failure) failure = other.failure;
  unwanted.insert(unwanted.end(), other.unwanted.begin(), other.unwanted.end());
  is_recovering = is_recovering || other.is_recovering;
  uploads.add(other.uploads);
}

Durability::Durability(const PeerContext& context, const Conversation& conversation, Copier& copier,
                       JobRetention retention, Inventory history)
    : context_(context),
      conversation_(conversation),
      copier_(copier),
      retention_(std::move(retention)),
      history_(std::move(history)),
      drain_until_s_(context.threads.now_s() + context.session.opened().config.timeout_s),
      uploads_(context, retention_.remote),
      rebuilder_(context.threads) {}

Durability::Poll Durability::poll() {
  Poll own{.written = awaited_.size(), .is_recovering = rebuilder_.is_running(), .uploads = uploads_.poll()};
  for (const auto& [slot, state] : context_.session.snapshots()) {
    const auto header = state.awaits_nodes() ? slot->header(state.sequence) : std::nullopt;
    if (header && !own.demand)
      own.demand = {header->id, {state.cause == Cause::none ? Cause::timed : state.cause, state.protect}};
  }
  auto sessions = copier_.guest_sessions();
  sessions.push_back(&context_.session);
  for (Session* session : sessions) {
    for (const auto& [slot, state] : session->snapshots()) {
      const auto header = state.owed ? slot->header(state.sequence) : std::nullopt;
      const auto place = header ? std::ranges::find(awaited_, header->id) : awaited_.end();
      if (place == awaited_.end()) continue;
      own.written = std::min<std::uint64_t>(own.written, place - awaited_.begin());
      if (!own.failure) own.failure = session->failure_of(state.sequence);
    }
  }
  // A disk that keeps failing must not keep the others from rebuilding.
  if (stage_ == Stage::draining && context_.topology.leads_node() &&
      context_.threads.now_s() < drain_until_s_)
    failure_in([&] { own.is_recovering = list_memory(context_, 0, false).is_draining; });
  return own;
}

bool Durability::advance(const Poll& all, bool has_saved, bool is_awaited) {
  const Stage stage = stage_;
  unwanted_.insert(all.unwanted.begin(), all.unwanted.end());
  const bool must_tidy = all.written > 0 || !all.unwanted.empty();
  if (must_tidy) agree(all.written);
  if (stage_ != Stage::steady && !all.is_recovering) recover();
  // A job that only reads leaves the remote alone.
  const bool may_upload =
      context_.has_remote && has_saved && (must_tidy || stage != stage_ || !uploads_.is_idle());
  if (may_upload) uploads_.advance(all.uploads, history_, is_awaited);
  const bool has_uploaded = may_upload && !all.uploads.is_busy;
  if (must_tidy || (has_uploaded && uploads_.is_idle())) tidy();
  return must_tidy || stage != stage_ || has_uploaded;
}

void Durability::take_up(const Demand& demand, bool is_held) {
  const auto view = find_step(context_.session, demand.id);
  if (is_held && view) {
    view->slot->owe(view->state.sequence, demand.terms.cause, demand.terms.protect);
    context_.session.notify(protocol::Wake{});
  }
  if (!is_held) {
    if (view) settle(*view);
    return;
  }
  if (context_.config.copies > 0) copier_.copy(demand.id, demand.terms);
  awaited_.push_back(demand.id);
  if (view) settle(*view);
}

void Durability::settle_all() const {
  for (const SlotView& view : context_.session.snapshots()) settle(view);
}

void Durability::stop() {
  rebuilder_.stop();
  uploads_.stop();
}

Inventory Durability::gather(const std::vector<CheckpointId>* ids) {
  Inventory own;
  if (const auto failure = context_.topology.leads_node()
                               ? failure_in([&] { own = list_disk(context_, ids); })
                               : std::nullopt) {
    context_.warn(cat("cannot read this node's checkpoints: ", failure->message));
    own.is_incomplete = true;
  }
  return conversation_.combine(Tag::rounds, std::move(own));
}

void Durability::agree(std::size_t count) {
  const auto end = awaited_.begin() + static_cast<std::ptrdiff_t>(count);
  const std::vector<CheckpointId> ids(awaited_.begin(), end);
  Inventory found = gather(&ids);
  if (found.is_incomplete) return;
  awaited_.erase(awaited_.begin(), end);
  history_.marks = std::move(found.marks);
  for (KnownStep& step : found.steps) {
    if (!step.is_checkpoint()) continue;
    agreed_ = std::max(agreed_, newly_agreed_.emplace_back(step.id));
    history_.add(std::move(step));
  }
}

void Durability::tidy() {
  // Until the earlier jobs' last writes are in the history, they would pass for leftovers.
  if (agreed_ == CheckpointId{} || stage_ == Stage::draining) return;
  RetentionRound round{
      retention_.local, agreed_, context_.config.copies, {awaited_.begin(), awaited_.end()}, unwanted_};
  if (context_.has_remote) {
    auto backlog = uploads_.backlog(history_);
    backlog.resize(std::min<std::size_t>(backlog.size(), retention_.max_backlog));
    round.spared.insert(backlog.begin(), backlog.end());
    if (const auto id = uploads_.under_way()) round.spared.insert(*id);
  }
  apply_retention(history_, round);
  if (!context_.topology.leads_node()) return;
  std::map<std::string, Session*> sessions{{"", &context_.session}};
  for (Session* guest : context_.config.copies > 0 ? copier_.guest_sessions() : std::vector<Session*>()) {
    if (guest->rank() == 0) sessions[paths::copies_of(guest->rank_in_job(0))] = guest;
  }
  for (const SlotView& view : context_.session.snapshots()) {
    const auto header = view.state.awaits_nodes() ? view.slot->header(view.state.sequence) : std::nullopt;
    if (header) round.spared.insert(header->id);
  }
  // What is left goes the next time.
  failure_in([&] { tidy_folders(context_, history_, round, sessions); });
}

// This job's own steps count only once they are agreed.
void Durability::survey_earlier_attempts() {
  Inventory found = gather(nullptr);
  if (found.is_incomplete) return;
  const std::uint32_t own_attempt = context_.session.opened().attempt.number;
  for (KnownStep& step : found.steps) {
    const bool is_news = stage_ == Stage::draining || history_.find_whole(step.id) != nullptr;
    if (step.id.attempt < own_attempt && is_news) history_.add(std::move(step));
  }
}

void Durability::recover() {
  survey_earlier_attempts();
  auto lacking = stage_ == Stage::draining ? plan_rebuild(history_, context_.topology, context_.config.copies)
                                           : std::vector<LackingCopy>();
  stage_ = lacking.empty() ? Stage::steady : Stage::rebuilding;
  tidy();
  std::erase_if(lacking, [this](const LackingCopy& copy) {
    return copy.node != context_.topology.own_node() || history_.find_whole(copy.share.id) == nullptr;
  });
  if (lacking.empty() || !context_.topology.leads_node()) return;
  rebuilder_.start([this, lacking] {
    const Conversation conversation(context_.messenger,
                                    [this](const auto& is_over, std::uint32_t) { rebuilder_.wait(is_over); });
    PartClient client(context_, conversation, Tag::rebuild, &rebuilder_);
    for (const LackingCopy& copy : lacking) {
      if (const auto failure = failure_in([&] { rebuild_copy(context_, client, rebuilder_, copy); }))
        context_.warn(
            cat("step ", copy.share.id.step, " did not get its lost copy back: ", failure->message));
    }
  });
}

}  // namespace ckptd
