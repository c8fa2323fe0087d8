#include "daemon/core/node/followers.hpp"

#include <algorithm>

namespace ckptd {
namespace {

constexpr double kLongestFollowerWait_s = 60;
constexpr double kLongestLease_s = 600;

struct RankSnapshot {
  const Run* run;
  SlotView view;
};
// The snapshots of one step, by their ranks in the job.
using NodeSnapshot = std::map<std::uint32_t, RankSnapshot>;
// By id and nonce.
using NodeSnapshots = std::map<std::pair<CheckpointId, std::uint64_t>, NodeSnapshot>;

// Those that all of the job's ranks on this node have captured.
NodeSnapshots whole_snapshots(const std::vector<Run*>& rings, const std::optional<CheckpointId>& after) {
  NodeSnapshots partial;
  NodeSnapshots whole;
  for (const Run* run : rings) {
    if (run->is_copy()) continue;
    for (const SlotView& view : run->ring().snapshots()) {
      const auto header = view.slot->header(view.state.sequence);
      if (!header || view.state.streamed || !header->has_possible_ranks() || header->id <= after) continue;
      NodeSnapshot& ranks = partial[{header->id, header->nonce}];
      ranks.try_emplace(header->rank_in_job(), RankSnapshot{run, view});
      if (ranks.size() == header->size_of_job() || ranks.size() == run->request().place.node_ranks.size())
        whole[{header->id, header->nonce}] = ranks;
    }
  }
  return whole;
}

}  // namespace

bool Followers::handle(const protocol::Message& message, const Reply& reply) {
  if (std::holds_alternative<protocol::Follow>(message.body)) {
    follow(message, reply);
    return true;
  }
  const auto known = followers_.find(reply.peer.get());
  if (known == followers_.end()) return false;
  if (const auto* request = std::get_if<protocol::Borrow>(&message.body)) {
    lend(known->second, *request, reply);
    return true;
  }
  if (!std::holds_alternative<protocol::EndLease>(message.body)) return false;
  end_lease(known->second);
  return true;
}

void Followers::follow(const protocol::Message& message, const Reply& reply) {
  const auto& request = std::get<protocol::Follow>(message.body);
  if (message.fds.empty()) fail(ErrorCode::invalid_argument, "the request lacks the run's directory");
  if (!(request.wait_s >= 0 && request.lease_s >= 0) || request.uuid.size() > limits::kKeyBytes)
    fail(ErrorCode::invalid_argument, "the request to follow a run is out of range");
  const DirectoryId directory = DirectoryId::of(message.fds[0].get());
  Follower& follower = followers_[reply.peer.get()];
  end_lease(follower);
  follower = {directory, request, reply, true,
              services_.now_s() + std::min(request.wait_s, kLongestFollowerWait_s)};
  serve(follower);
}

void Followers::lend(const Follower& follower, const protocol::Borrow& request, const Reply& reply) const {
  for (const Run* run : runs_.rings_of(follower.directory, follower.request.uuid)) {
    if (runs_.key_of(*run) == request.ring) return reply(protocol::Done{}, run->ring().descriptors());
  }
  reply(protocol::Done{});
}

void Followers::serve(Follower& follower) {
  const protocol::Follow& request = follower.request;
  const auto rings = runs_.rings_of(follower.directory, request.uuid);
  const double now_s = services_.now_s();
  const bool goes_on_waiting = now_s < follower.until_s;
  // Before the look, so that a snapshot is either seen or announced.
  if (goes_on_waiting) std::ranges::for_each(rings, &Run::await_snapshot);
  const NodeSnapshots snapshots = whole_snapshots(rings, request.after);
  follower.is_waiting = snapshots.empty() && goes_on_waiting;
  if (follower.is_waiting) return;
  if (snapshots.empty()) return follower.reply(protocol::Offer{});

  const auto leased = std::ranges::find_if(snapshots, [&request](const auto& snapshot) {
    return request.joins_lease && snapshot.second.begin()->second.view.is_leased();
  });
  const auto& [name, ranks] = leased != snapshots.end() ? *leased : *snapshots.rbegin();
  protocol::Offer offer{name.first, name.second};
  for (const auto& entry : ranks) {
    const auto& [run, view] = entry.second;
    if (request.is_firm) view.slot->lease().firm_sequence = view.state.sequence;
    view.slot->lease().sequence = view.state.sequence;
    follower.lease.push_back(view);
    offer.parts.push_back(
        {runs_.key_of(*run), run->ring().fingerprint(), view.slot->id(), view.state.sequence});
    offer.is_live = offer.is_live || (run->is_open() && run->attempt().nonce == offer.nonce);
  }
  follower.until_s = now_s + std::min(request.lease_s, kLongestLease_s);
  follower.reply(std::move(offer));
}

void Followers::end_lease(Follower& follower) {
  for (const SlotView& ended : std::exchange(follower.lease, {})) {
    const auto is_same = [&ended](const SlotView& view) {
      return view.slot == ended.slot && view.state.sequence == ended.state.sequence;
    };
    const bool is_shared = std::ranges::any_of(
        followers_, [&](const auto& other) { return std::ranges::any_of(other.second.lease, is_same); });
    if (!is_shared && ended.is_leased()) ended.slot->lease().sequence = 0;
  }
}

void Followers::on_gone(const Peer& peer) {
  const auto known = followers_.find(&peer);
  if (known == followers_.end()) return;
  end_lease(known->second);
  followers_.erase(known);
}

void Followers::on_news_of(const std::vector<Run*>& runs) {
  for (auto& [peer, follower] : followers_) {
    if (follower.is_waiting && std::ranges::count(runs, follower.directory, &Run::directory) > 0)
      serve(follower);
  }
}

void Followers::on_tick() {
  for (auto& [peer, follower] : followers_) {
    if (services_.now_s() >= follower.until_s) follower.is_waiting ? serve(follower) : end_lease(follower);
  }
}

}  // namespace ckptd
