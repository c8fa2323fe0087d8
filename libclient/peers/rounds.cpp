#include "libclient/peers/rounds.hpp"

#include <algorithm>

namespace ckptd {
namespace {

constexpr double kShortestRest_s = 0.002;
constexpr double kLongestRest_s = 0.25;

}  // namespace

struct Rounds::Poll {
  Copier::Poll copies;
  Durability::Poll disks;
  std::uint64_t progress = 0;
  bool is_awaited = false;
  bool is_leaving = false;
  CKPTD_FIELDS(copies, disks, progress, is_awaited, is_leaving)

  void add(const Poll& other) {
    copies.add(other.copies);
    disks.add(other.disks);
    progress += other.progress;
    is_awaited = is_awaited || other.is_awaited;
    is_leaving = is_leaving || other.is_leaving;
  }
};

template <class Change>
void Rounds::publish(Change change) {
  Lock lock(mutex_);
  change(state_);
  lock.unlock();
  if (waiters_ > 0) context_.threads.wake();
}

Rounds::Rounds(const PeerContext& context, const Group& group, PartServer& server,
               Copier::ConnectGuest connect, const JobRetention& retention, const Inventory* history)
    : context_(context),
      server_(server),
      task_(context.threads),
      conversation_(context.messenger,
                    [this](const std::function<bool()>& is_over, std::uint32_t rank) {
                      Lock lock(mutex_);
                      state_.awaited_rank = rank;
                      lock.unlock();
                      task_.wait([&] { return is_over() || server_.failure(); });
                      if (const auto failure = server_.failure()) throw LinkLost(failure->message);
                    }),
      copier_(context, conversation_, task_, server, std::move(connect)) {
  copier_.open_guests(group);
  if (history != nullptr) {
    durability_.emplace(context, conversation_, copier_, retention, *history);
    publish_durability(true);
  }
  task_.start([this] { run(); });
}

void Rounds::remove(const std::vector<CheckpointId>& ids) {
  const Lock lock(mutex_);
  unwanted_.insert(unwanted_.end(), ids.begin(), ids.end());
}

std::shared_ptr<const void> Rounds::hurry() {
  ++waiters_;
  has_news_ = true;
  context_.threads.wake();
  return {this, [this](const void*) { --waiters_; }};
}

void Rounds::leave() {
  copier_.give_up();
  is_leaving_ = has_news_ = true;
  context_.threads.wake();
}

void Rounds::stop() {
  task_.stop();
  if (!durability_) return;
  durability_->stop();
  durability_->settle_all();
}

void Rounds::let_go() const {
  copier_.let_go();
  if (durability_) durability_->settle_all();
}

void Rounds::run() {
  try {
    for (Poll all; play(all = conversation_.combine(Tag::rounds, poll()));) pause_after(all);
  } catch (const Error&) {
    if (durability_) durability_->settle_all();  // a save may be waiting for a slot
    throw;
  }
  if (durability_) durability_->stop();
  server_.end(conversation_, task_);
}

Rounds::Poll Rounds::poll() {
  has_news_ = false;
  Poll own{copier_.poll(), durability_ ? durability_->poll() : Durability::Poll{},
           context_.progress + context_.session.control()->progress, waiters_ > 0, is_leaving_};
  for (const Session* guest : copier_.guest_sessions()) own.progress += guest->control()->progress;
  const Lock lock(mutex_);
  own.disks.unwanted = std::exchange(unwanted_, {});
  return own;
}

bool Rounds::play(const Poll& all) {
  const Copier::Poll& copies = all.copies;
  copier_.take_note(copies);
  copier_.set_awaited(waiters_ > 0);
  if (durability_) {
    const bool has_changed = durability_->advance(all.disks, copies.saves > 0, all.is_awaited);
    if (has_changed) changed_at_s_ = context_.threads.now_s();
    publish([&all](State& state) { state.write_failure = all.disks.failure; });
    publish_durability(has_changed);
  }
  // A rank that is behind may still capture it.
  auto demand = all.disks.demand && all.disks.demand->id <= copies.passed ? all.disks.demand : std::nullopt;
  if (durability_ && !all.disks.demand) demand = durability_->substitute(copies.held);
  const auto next = copier_.choose(copies, all.is_awaited);
  if (!all.is_leaving && (demand || next)) {
    // Those who wait for the step must see it here before its slot is settled.
    publish([&demand](State& state) {
      state.is_copying = true;
      if (demand) state.awaited.push_back(demand->id);
    });
    demand ? durability_->take_up(*demand, std::ranges::binary_search(copies.held, demand->id))
           : copier_.copy(*next);
    if (demand) publish_durability(false);
    changed_at_s_ = context_.threads.now_s();
    has_news_ = has_news_ || demand.has_value();
  }
  show_safe_step();
  const bool is_calm = !demand && !copier_.choose(copies, true);
  publish([&](State& state) {
    ++state.rounds;
    state.progress = all.progress;
    state.is_copying = false;
    state.calm_rounds += is_calm ? 1 : 0;
    if (is_calm) state.calm_saves = copies.saves;
  });
  return !all.is_leaving;
}

void Rounds::pause_after(const Poll& all) {
  const bool is_busy =
      all.is_awaited || (durability_ && (!durability_->awaited().empty() || durability_->is_recovering()));
  const double rest_s =
      is_busy ? std::clamp((context_.threads.now_s() - changed_at_s_) / 8, kShortestRest_s, kLongestRest_s)
              : kLongestRest_s;
  task_.wait([&] { return has_news_ || copier_.saves() > all.copies.saves; }, rest_s, rest_s);
}

void Rounds::publish_durability(bool has_changed) {
  Durability& durability = *durability_;
  const Uploads& uploads = durability.uploads();
  const auto history = has_changed ? std::make_shared<Inventory>(durability.history()) : nullptr;
  for (const KnownStep& step :
       has_changed ? std::span(durability.history().steps) : std::span<const KnownStep>()) {
    const auto is_elsewhere = [this](const KnownShare& share) {
      return share.on_remote || share.nodes.size() > 1 ||
             (!share.nodes.empty() && share.nodes[0] != context_.topology.own_node());
    };
    if (step.ranks_where(is_elsewhere).covers(step.job_size)) safe_on_disk_ = step.id;
  }
  publish([&](State& state) {
    if (history) state.history = history;
    for (const CheckpointId& id : durability.take_agreed()) state.agreed.insert(id);
    state.awaited = durability.awaited();
    state.is_recovering = durability.is_recovering();
    state.is_uploading = !uploads.is_idle();
    state.upload_failures = uploads.failures();
    state.upload_failure = uploads.failure();
  });
}

void Rounds::show_safe_step() {
  const CheckpointId safe = std::max(safe_on_disk_, copier_.floor());
  const auto control = context_.session.control();
  control->safe_step = safe.step;
  control->safe_attempt = safe.attempt;
  control->peer_sent_bytes = context_.messenger.sent_bytes();
}

}  // namespace ckptd
