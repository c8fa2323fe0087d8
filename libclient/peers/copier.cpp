#include "libclient/peers/copier.hpp"

#include <algorithm>

namespace ckptd {
namespace {

// In saves. A try costs hashing the state.
constexpr std::uint64_t kLongestSparingPause = 1024;
constexpr std::uint64_t kLongestFailingPause = 32;

CopyOutcome outcome_of(std::uint32_t rank, const std::function<CopyOutcome()>& work) {
  CopyOutcome outcome;
  if (const auto failure = failure_in([&] { outcome = work(); }))
    outcome = {CopyOutcome::Kind::failed, cat("on rank ", rank, ": ", failure->message)};
  return outcome;
}

}  // namespace

void Copier::Poll::add(const Poll& other) {
  std::erase_if(held,
                [&other](const CheckpointId& id) { return !std::ranges::binary_search(other.held, id); });
  passed = std::min(passed, other.passed);
  saves = std::min(saves, other.saves);
  floor = std::max(floor, other.floor);
}

Copier::Copier(const PeerContext& context, const Conversation& conversation, const Task& task,
               PartServer& server, ConnectGuest connect)
    : context_(context),
      conversation_(conversation),
      server_(server),
      client_(context, conversation, Tag::copies, &task),
      connect_(std::move(connect)),
      attempts_{context.session.attempt()} {
  client_.check_goes_on = [this] {
    if (is_giving_up_) fail(ErrorCode::corrupt, "the run is being closed");
  };
  find_partners();
}

void Copier::find_partners() {
  if (context_.topology.nodes() == 1) return;
  auto [keepers, owners] = context_.topology.partners(std::max(context_.config.copies, 1U), distance_ - 1);
  keepers_ = std::move(keepers);
  for (Guest& guest : guests_) guest.close(false);
  guests_.clear();
  for (const std::uint32_t owner : owners)
    guests_.emplace_back(context_, owner, [this, owner] { return connect_(owner); });
}

// In a folder of copies, as in any run, the first rank begins the attempt and the others join it.
void Copier::open_guests(const Group& group) {
  if (is_sparing()) return;
  for (const bool leading : {true, false}) {
    group.together([&] {
      for (Guest& guest : guests_) {
        if ((context_.topology.index_of(guest.owner()) == 0) == leading) guest.session();
      }
    });
  }
}

void Copier::on_saved(const CheckpointId& id, std::uint64_t sequence) {
  const protocol::AttemptKey attempt = context_.session.attempt();
  const Lock lock(mutex_);
  if (attempts_.back() != attempt) attempts_.push_back(attempt);
  if (sequence != 0) saved_.emplace_back(id, sequence);
  // An old one may still be in the ring, if it is kept or being written.
  std::erase_if(saved_, [this](const auto& item) { return !context_.session.find_snapshot(item.second); });
  passed_ = id;
  ++saves_;
}

void Copier::on_restored(const CheckpointId& id) {
  const Lock lock(mutex_);
  if (saves_ > 0) return;
  restored_ = id;
  set_kept(id, true);
}

std::uint64_t Copier::saves() const {
  const Lock lock(mutex_);
  return saves_;
}

Copier::Poll Copier::poll() {
  const Lock lock(mutex_);
  Poll own{.passed = passed_, .saves = saves_, .floor = restored_};
  for (const auto& [id, sequence] : saved_) {
    if (context_.session.find_snapshot(sequence)) own.held.push_back(id);
  }
  for (const Guest& guest : guests_) own.floor = std::max(own.floor, guest.floor());
  return own;
}

void Copier::take_note(const Poll& all) {
  agreed_saves_ = all.saves;
  // The last job may have died before this keeper heard that a step's copies had all arrived.
  if (floor_ == CheckpointId{}) {
    for (Guest& guest : guests_) guest.confirm(all.floor);
  }
  if (!std::ranges::binary_search(all.held, floor_)) floor_ = {};
}

std::optional<CheckpointId> Copier::choose(const Poll& all, bool is_awaited) const {
  if (keepers_.empty() || all.held.empty() || all.saves < resume_at_saves_) return std::nullopt;
  const CheckpointId& newest = all.held.back();
  return newest > tried_ || (is_awaited && newest == missed_) ? std::optional(newest) : std::nullopt;
}

void Copier::copy(const CheckpointId& id, const Terms& terms) {
  const bool goes_to_disk = terms.cause != Cause::none;
  tried_ = std::max(tried_, id);
  set_kept(id, true);
  CopyOutcome outcome = follow_attempts(id.attempt);
  if (outcome.kind == CopyOutcome::Kind::kept) outcome = exchange(id, goes_to_disk || id == missed_);
  missed_ = outcome.kind == CopyOutcome::Kind::missed && id != missed_ ? id : CheckpointId{};
  const bool is_kept = outcome.kind == CopyOutcome::Kind::kept;
  if (is_kept && id >= floor_) {
    floor_ = id;
    for (Guest& guest : guests_) guest.confirm(id);
    keep_only(id);
    pause_saves_ = 0;
  }
  if (id != floor_) set_kept(id, false);
  for (Guest& guest : guests_) {
    if (is_kept && goes_to_disk) guest.owe(id, terms);
  }
  if (!is_kept) on_failed(outcome);
  if (outcome.why.empty() || is_sparing() || !warned_of_.insert(outcome.kind).second) return;
  context_.warn(is_kept
                    ? outcome.why
                    : cat("step ", id.step,
                          " has no copies on other nodes, and later steps may not either: ", outcome.why));
}

// The folders of copies go through each of the job's attempts, since their ranks take a gap for another job.
CopyOutcome Copier::follow_attempts(std::uint32_t attempt) {
  if (is_sparing() || !context_.own_disks()) return {};
  Lock lock(mutex_);
  const auto attempts = attempts_;
  lock.unlock();
  for (std::size_t& i = followed_attempts_; i < attempts.size() && attempts[i].number <= attempt; ++i) {
    const protocol::Begin request{.after_attempt = i > 0 ? attempts[i - 1].number : 0, .join = attempts[i]};
    for (const bool leading : {true, false}) {
      CopyOutcome outcome =
          conversation_.combine(Tag::rounds, outcome_of(context_.rank(), [&] {
                                  for (Session* session : guest_sessions()) {
                                    if ((session->rank() == 0) == leading)
                                      session->request(request, "the daemon to begin an attempt");
                                  }
                                  return CopyOutcome{};
                                }));
      if (outcome.kind != CopyOutcome::Kind::kept) return outcome;
    }
  }
  return {};
}

CopyOutcome Copier::exchange(const CheckpointId& id, bool waits_for_room) {
  using Outcome = CopyOutcome::Kind;
  std::shared_ptr<MemoryPart> own;
  CopyOutcome outcome = outcome_of(context_.rank(), [&]() -> CopyOutcome {
    const auto view = find_step(context_.session, id);
    if (view && view->state.streamed) fail(ErrorCode::out_of_memory, "the state does not fit in memory");
    if (view)
      own = MemoryPart::open(*view, context_.session.ring().segments,
                             {is_awaited_ ? context_.copy_threads() : 1});
    return {own ? Outcome::kept : Outcome::missed};
  });
  const auto offered = own ? server_.offer(Tag::copies, own) : nullptr;
  const std::string own_offer = own ? encode(own->contents()) : "";
  std::vector<std::vector<Message>> sent;
  sent.reserve(keepers_.size());
  for (const std::uint32_t keeper : keepers_)
    sent.push_back(context_.messenger.send_note(keeper, Tag::offers, own_offer));
  std::vector<std::string> offers;
  for (const Guest& guest : guests_) offers.push_back(conversation_.receive_note(guest.owner(), Tag::offers));
  for (auto& messages : sent) conversation_.finish(std::move(messages));

  auto text = offers.begin();
  for (auto guest = guests_.begin(); guest != guests_.end() && outcome.kind == Outcome::kept;
       ++guest, ++text) {
    outcome.add(outcome_of(context_.rank(), [&]() -> CopyOutcome {
      if (text->empty()) return {Outcome::missed};
      const Contents offer = Contents::parse(*text);
      if (PartName::of(offer.header) != PartName{id, own->contents().header.nonce, guest->owner()})
        fail(ErrorCode::corrupt, "rank ", guest->owner(), " has offered another step");
      return guest->receive(offer, *own, waits_for_room, client_);
    }));
  }
  return conversation_.combine(Tag::rounds, std::move(outcome));
}

void Copier::on_failed(const CopyOutcome& outcome) {
  if (outcome.kind == CopyOutcome::Kind::missed) return;
  // A floor that cannot move would take a slot for good.
  floor_ = {};
  keep_only(floor_);
  // Where a replica spans several nodes, as under HSDP, a node's twin lies as many nodes further on.
  if (outcome.kind == CopyOutcome::Kind::is_no_replica) {
    const std::uint32_t nodes = context_.topology.nodes();
    const std::uint32_t before = distance_;
    do {
      distance_ = distance_ % (nodes - 1) + 1;
    } while (nodes % distance_ != 0);
    if (distance_ != before) find_partners();
    if (distance_ != 1) return;
  }
  pause_saves_ = std::min(2 * pause_saves_ + 1, is_sparing() ? kLongestSparingPause : kLongestFailingPause);
  resume_at_saves_ = agreed_saves_ + pause_saves_;
}

void Copier::set_kept(const CheckpointId& id, bool is_kept) const {
  const auto view = find_step(context_.session, id);
  if (!view) return;
  view->slot->update([&](SlotState& state) {
    state.kept = is_kept;
    return state.holds(view->state.sequence);
  });
}

void Copier::keep_only(const CheckpointId& id) const {
  const auto kept = find_step(context_.session, id);
  for (const auto& slot : context_.session.slots()) {
    if (!kept || slot != kept->slot)
      slot->update([](SlotState& state) { return std::exchange(state.kept, false); });
  }
}

std::vector<Session*> Copier::guest_sessions() {
  std::vector<Session*> sessions;
  for (Guest& guest : guests_) {
    if (guest.is_open()) sessions.push_back(&guest.session());
  }
  return sessions;
}

void Copier::close(bool are_needed) {
  if (!are_needed) keep_only({});
  for (Guest& guest : guests_) guest.close(are_needed);
}

}  // namespace ckptd
