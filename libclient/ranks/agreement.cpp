#include "libclient/ranks/agreement.hpp"

#include <algorithm>

namespace ckptd {
namespace {

// The floor, and the two before it that an alarm may want to protect.
constexpr std::size_t kTracked = 3;
// A proposal is its id, its id negated, the restriction, these for each snapshot, and then the extra values.
constexpr std::size_t kRestriction = 4;
constexpr std::size_t kIdValues = 5;
enum Field : std::size_t { kLacks, kDemand, kProtect, kFields };
constexpr std::size_t kExtraValuesAt = kIdValues + (1 + kTracked) * kFields;
constexpr std::int64_t kRegular = 256;  // outranks every other cause

std::int64_t demand_of(const SlotState& state) {
  if (!state.owed && !state.durable) return 0;
  return static_cast<std::int64_t>(state.cause) + (is_regular(state.cause) ? kRegular : 0);
}

void confirm(const SlotView& view) {
  view.slot->update([&view](SlotState& state) {
    state.tentative = false;
    return state.holds(view.state.sequence);
  });
}

}  // namespace

Agreement::Agreement(const Group& group, Session& session) : group_(group), session_(session) {
  std::vector<SlotView> views;
  std::vector<CheckpointId> held;
  for (const SlotView& view : session.snapshots()) {
    const auto header = view.slot->header(view.state.sequence);
    if (!header || !session.is_own(*header)) continue;
    views.push_back(view);
    held.push_back(header->id);
  }
  const auto candidates = group.share(held);
  const auto position = [&held](const CheckpointId& id) { return std::find(held.begin(), held.end(), id); };
  Group::Values lacks;
  for (const CheckpointId& id : candidates) lacks.push_back(position(id) == held.end() ? 1 : 0);
  lacks = group.max(std::move(lacks));
  for (std::size_t i = candidates.size(); i-- > 0 && whole_.empty();) {
    if (lacks[i] != 0) continue;
    const SlotView& floor = views[position(candidates[i]) - held.begin()];
    confirm(floor);
    whole_.push_back(floor.state.sequence);
  }
}

void Agreement::propose(const CheckpointId& id, std::uint64_t sequence, const Outlook& own,
                        const Group::Values& extra) {
  std::vector<std::uint64_t> sequences{sequence};
  sequences.insert(sequences.end(), whole_.begin(), whole_.end());
  Group::Values values{id.step, -id.step, id.repeat, -std::int64_t{id.repeat}, own.restriction};
  for (const std::uint64_t tracked : sequences) {
    const auto view = session_.find_snapshot(tracked);
    values.insert(values.end(),
                  {view ? 0 : 1, view ? demand_of(view->state) : 0, view && view->state.protect ? 1 : 0});
  }
  if (sequence == 0) values[kIdValues + kDemand] = static_cast<std::int64_t>(own.wish);
  values.resize(kExtraValuesAt);
  values.insert(values.end(), extra.begin(), extra.end());
  saved_since_asked_ = true;
  proposal_.emplace(Proposal{id.step, std::move(sequences), group_.start(std::move(values))});
}

std::optional<std::int64_t> Agreement::proposed_step() const {
  return proposal_ ? std::optional(proposal_->step) : std::nullopt;
}

std::optional<Agreement::Result> Agreement::finish_proposal() {
  if (!proposal_) return std::nullopt;
  const Group::Values values = group_.finish(proposal_->round);
  // The proposal stays open, since such ranks must save no more.
  if (values[0] != -values[1] || values[2] != -values[3]) {
    fail(ErrorCode::invalid_argument, "the ranks are out of step: in one call they saved steps from ",
         -values[1], " to ", values[0],
         ". Every rank must make the same calls to `save`, with the same steps");
  }
  const Proposal proposal = std::move(*proposal_);
  proposal_.reset();
  const auto field = [&values](std::size_t snapshot, Field which) {
    return values[kIdValues + snapshot * kFields + which];
  };
  const auto cause = [&field](std::size_t snapshot) {
    return static_cast<Cause>(field(snapshot, kDemand) % kRegular);
  };
  bool news = false;
  for (std::size_t i = proposal.sequences.size(); i-- > 0;) {
    const auto view = session_.find_snapshot(proposal.sequences[i]);
    if (!view || field(i, kLacks) != 0 || cause(i) == Cause::none) continue;
    view->slot->owe(view->state.sequence, cause(i), field(i, kProtect) != 0);
    news = news || (!view->state.owed && view->slot->state().owed);
  }
  if (news) session_.notify(protocol::Wake{});

  const bool whole = field(0, kLacks) == 0;
  const auto newest = session_.find_snapshot(proposal.sequences[0]);
  if (newest && whole) confirm(*newest);
  if (newest && !whole && !newest->state.busy())
    newest->slot->exchange(newest->state, {.phase = Phase::empty});
  if (whole) whole_.push_front(proposal.sequences[0]);
  if (whole_.size() > kTracked) whole_.pop_back();
  outlook_ = {whole || is_regular(cause(0)) ? Cause::none : cause(0), values[kRestriction]};
  return Result{proposal.step, whole, cause(0), {values.begin() + kExtraValuesAt, values.end()}};
}

bool Agreement::wants_snapshot(std::int64_t step, const Outlook& own, bool affordable,
                               bool affordable_again) {
  if (asked_step_ == step) return wanted_ && !saved_since_asked_;
  if (wishes_) {
    const Group::Values all = group_.finish(*wishes_);
    wanted_ = saved_since_asked_ ? all[2] == 0 : all[0] != 0 || all[1] == 0;
    if (!saved_since_asked_) outlook_ = {static_cast<Cause>(all[0]), all[3]};
  }
  wishes_.reset();
  wishes_.emplace(group_.start(
      {static_cast<std::int64_t>(own.wish), affordable ? 0 : 1, affordable_again ? 0 : 1, own.restriction}));
  asked_step_ = step;
  saved_since_asked_ = false;
  return wanted_;
}

}  // namespace ckptd
