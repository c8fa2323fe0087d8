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
  for (const CheckpointId& id : other.draining) {
    if (std::ranges::count(draining, id) == 0) draining.push_back(id);
  }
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
  if (!context_.topology.leads_node() || (stage_ != Stage::draining && late_.empty())) return own;
  failure_in([&] {
    for (const protocol::Holding& holding : list_holdings(context_.session)) {
      if (holding.is_owed && holding.header.id.attempt < context_.session.opened().attempt.number)
        own.draining.push_back(holding.header.id);
    }
  });
  // A disk that keeps failing must not keep the others from rebuilding.
  own.is_recovering =
      own.is_recovering || (!own.draining.empty() && context_.threads.now_s() < drain_until_s_);
  return own;
}

bool Durability::advance(const Poll& all, bool has_saved, bool is_awaited) {
  unwanted_.insert(all.unwanted.begin(), all.unwanted.end());
  const bool must_tidy = all.written > 0 || !all.unwanted.empty();
  if (must_tidy) agree(all.written);
  const bool has_drained = !late_.empty() && all.draining.empty();
  if (stage_ == Stage::steady && (std::exchange(lacks_copies_, false) || has_drained))
    stage_ = Stage::draining;
  const bool recovers = stage_ != Stage::steady && !all.is_recovering;
  if (recovers) recover(all);
  // A job that only reads leaves the remote alone.
  const bool may_upload = context_.has_remote && has_saved && (must_tidy || recovers || !uploads_.is_idle());
  if (may_upload) uploads_.advance(all.uploads, history_, is_awaited);
  const bool has_uploaded = may_upload && !all.uploads.is_busy;
  if (must_tidy || (has_uploaded && uploads_.is_idle())) tidy();
  return must_tidy || recovers || has_uploaded;
}

std::optional<Durability::Demand> Durability::substitute(const std::vector<CheckpointId>& held) const {
  if (!missed_ || !awaited_.empty() || held.empty() || held.back() <= missed_->id) return std::nullopt;
  return Demand{held.back(), missed_->terms};
}

void Durability::take_up(const Demand& demand, bool is_held) {
  if (missed_ && is_held) missed_->id = std::max(missed_->id, demand.id);
  if (!is_held && !is_regular(demand.terms.cause) && demand.id > agreed_) missed_ = demand;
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
  // A checkpoint's marks leave the disks with it, and it may still be on the remote.
  for (const auto& [id, marks] : history_.marks) {
    if (history_.find_whole(id) != nullptr)
      found.add_marks(id, {.regular = marks.regular, .protect = marks.protect});
  }
  history_.marks = std::move(found.marks);
  for (KnownStep& step : found.steps) {
    if (std::ranges::count(ids, step.id) == 0) {
      if (history_.find_whole(step.id) != nullptr) history_.add(std::move(step));  // it is damaged
      continue;
    }
    if (!step.is_checkpoint()) continue;
    agreed_ = std::max(agreed_, newly_agreed_.emplace_back(step.id));
    lacks_copies_ = lacks_copies_ || std::ranges::any_of(step.shares, [this](const KnownShare& share) {
                      return share.nodes.size() <= context_.config.copies;
                    });
    history_.add(std::move(step));
  }
  if (missed_ && missed_->id <= agreed_) missed_.reset();
}

void Durability::tidy() {
  // Until the earlier jobs' last writes are in the history, they would pass for leftovers.
  if (agreed_ == CheckpointId{} || stage_ == Stage::draining) return;
  RetentionRound round{
      retention_.local, agreed_, context_.config.copies, {awaited_.begin(), awaited_.end()}, unwanted_};
  round.spared.insert(late_.begin(), late_.end());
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
bool Durability::survey_again() {
  Inventory found = gather(nullptr);
  if (found.is_incomplete) return false;
  const std::uint32_t own_attempt = context_.session.opened().attempt.number;
  for (KnownStep& step : found.steps) {
    const bool is_news = stage_ == Stage::draining && step.id.attempt < own_attempt;
    if (is_news || history_.find_whole(step.id) != nullptr) history_.add(std::move(step));
  }
  return true;
}

void Durability::recover(const Poll& all) {
  if (!survey_again()) return;
  if (stage_ == Stage::draining) late_ = {all.draining.begin(), all.draining.end()};
  auto lacking = stage_ == Stage::draining ? plan_rebuild(history_, context_.topology, context_.config.copies)
                                           : std::vector<LackingCopy>();
  stage_ = lacking.empty() ? Stage::steady : Stage::rebuilding;
  tidy();
  for (const auto& [id, why] : std::exchange(not_rebuilt_, {})) {
    if (history_.find_whole(id) != nullptr)  // or else retention removed it while it was being fetched
      context_.warn(cat("step ", id.step, " did not get its lost copy back: ", why));
  }
  std::erase_if(lacking, [this](const LackingCopy& copy) {
    // A daemon that is still at a step might clear it away. Its turn comes when that has ended.
    return copy.node != context_.topology.own_node() || late_.contains(copy.share.id) ||
           history_.find_whole(copy.share.id) == nullptr;
  });
  if (lacking.empty() || !context_.topology.leads_node()) return;
  rebuilder_.start([this, lacking] {
    const Conversation conversation(context_.messenger,
                                    [this](const auto& is_over, std::uint32_t) { rebuilder_.wait(is_over); });
    PartClient client(context_, conversation, Tag::rebuild, &rebuilder_);
    for (const LackingCopy& copy : lacking) {
      if (const auto failure = failure_in([&] { rebuild_copy(context_, client, rebuilder_, copy); }))
        not_rebuilt_.emplace_back(copy.share.id, failure->message);
    }
  });
}

}  // namespace ckptd
