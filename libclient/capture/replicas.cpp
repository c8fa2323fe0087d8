#include "libclient/capture/replicas.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "common/os/scope.hpp"
#include "common/os/system.hpp"
#include "common/state/tree.hpp"
#include "store/format/hash.hpp"

namespace ckptd {
namespace {

// Less than this is not worth waiting for the other ranks, unless it is marked.
constexpr std::uint64_t kLeastDealtBytes = kMiB;
// Arrays up to this size, such as batch norm's statistics, often agree only until the first step.
constexpr std::uint64_t kBufferBytes = 16 * kKiB;
constexpr double kLongestWait_s = 5;
constexpr std::uint64_t kLongestAbstention = 1024;  // saves
// How seldom an array is compared that keeps differing, and one that no other rank has.
constexpr std::uint32_t kLongestPeriod = 64;
constexpr std::uint32_t kLonePeriod = 1024;
constexpr std::uint64_t kQuietSaves = 1000;

template <class Visit>
void for_each_seat(std::uint32_t seats, Visit visit) {
  for (; seats != 0; seats &= seats - 1) visit(static_cast<std::size_t>(std::countr_zero(seats)));
}

std::uint32_t seats_with(const Hash& digest, std::span<const Hash* const> digests) {
  std::uint32_t seats = 0;
  for (std::size_t seat = 0; seat < digests.size(); ++seat)
    seats |= digests[seat] != nullptr && *digests[seat] == digest ? 1U << seat : 0;
  return seats;
}

Hash digest_of(std::span<const ChunkRef> chunks) {
  if (chunks.size() == 1) return chunks[0].hash;
  std::vector<Hash> hashes(chunks.size());
  std::ranges::transform(chunks, hashes.begin(), &ChunkRef::hash);
  return hash_of(std::as_bytes(std::span(hashes)));
}

}  // namespace

Replicas::Replicas(Session& session, std::uint32_t rank) : session_(session) {
  auto answer = session.request(protocol::TakeSeat{}, "the daemon to name the other ranks on this node");
  ranks_ = std::move(answer_of<protocol::Seated>(answer).ranks);
  if (ranks_.empty()) return;
  seat_ = static_cast<std::size_t>(std::ranges::find(ranks_, rank) - ranks_.begin());
  if (answer.fds.size() == 1) board_.emplace(std::move(answer.fds[0]));
  if (!board_ || seats_of(*board_).size() != ranks_.size() ||
      seat_ >= std::min(ranks_.size(), Seat::kMostSeats))
    fail(ErrorCode::daemon, "the daemon sent no place to compare replicas");
}

void Replicas::begin(const CheckpointId& id) {
  id_ = id;
  ++saves_;
  has_posted_ = false;
  waited_s_ = 0;
  if (saves_ < abstains_until_) abstain();
}

std::vector<std::size_t> Replicas::choose(const SlotLayout& layout, const std::vector<std::uint64_t>& keys,
                                          std::vector<std::size_t> candidates) const {
  if (!board_ || has_posted_) return {};
  const auto& marks = layout.tree.marks;
  const auto size_of = [&layout](std::size_t array) { return layout.description.arrays[array].size_bytes(); };
  std::erase_if(candidates, [&](std::size_t array) {
    const auto track = tracks_.find(keys[array]);
    return marks[array] == Mark::per_rank || (track != tracks_.end() && saves_ % track->second.period != 0);
  });
  std::uint64_t total = 0;
  for (const std::size_t array : candidates) total += size_of(array);
  if (total < kLeastDealtBytes)
    std::erase_if(candidates, [&](std::size_t array) { return marks[array] != Mark::replicated; });
  if (candidates.size() > Seat::kMostEntries) {
    std::ranges::stable_sort(candidates, std::greater(), size_of);
    candidates.resize(Seat::kMostEntries);
  }
  const auto key = [&keys](std::size_t array) { return keys[array]; };
  std::ranges::stable_sort(candidates, {}, key);
  candidates.erase(
      std::unique(candidates.begin(), candidates.end(), [&](auto a, auto b) { return key(a) == key(b); }),
      candidates.end());
  return candidates;
}

void Replicas::post(const List& list, bool abstains) {
  if (!board_ || std::exchange(has_posted_, true)) return;
  Seat& seat = seats_of(*board_)[seat_];
  seat.id = id_;
  seat.abstains = abstains ? 1 : 0;
  seat.count = static_cast<std::uint32_t>(list.size());
  std::ranges::copy(list, seat.entries.begin());
  seat.saves = saves_;
}

bool Replicas::wait_for_all() {
  // The session's clock may jump, so it only bounds the wait. The stall is counted on a steady one.
  const double began_at_s = session_.wall_s();
  const AtScopeExit count(
      [this, since_s = monotonic_seconds()] { waited_s_ = monotonic_seconds() - since_s; });
  const double longest_s = std::min(kLongestWait_s, session_.opened().config.timeout_s / 2);
  const std::uint64_t save = saves_;
  Deadline deadline = session_.deadline();
  for (const Seat& seat : seats_of(*board_)) {
    while (seat.saves < save) {
      if (seat.is_gone != 0 || std::abs(session_.wall_s() - began_at_s) > longest_s) return false;
      session_.pause(deadline, "the other ranks on this node");
    }
  }
  return save == saves_;  // or a signal handler has saved meanwhile
}

std::vector<std::optional<Replicas::List>> Replicas::collect() {
  if (!wait_for_all()) {
    last_pause_ = std::min(2 * last_pause_ + 1, kLongestAbstention);
    abstains_until_ = saves_ + last_pause_;
    return {};
  }
  last_pause_ /= 2;
  std::vector<std::optional<List>> lists;
  for (Seat& seat : seats_of(*board_)) {
    const auto entries = std::span(seat.entries).first(std::min<std::size_t>(seat.count, Seat::kMostEntries));
    lists.push_back(seat.abstains != 0 ? std::nullopt : std::optional(List(entries.begin(), entries.end())));
    // A read-modify-write orders the copy before this look.
    if (seat.id != id_ || seat.saves.fetch_add(0) != saves_) return {};
  }
  return lists;
}

Replicas::Deal Replicas::deal(const SlotLayout& layout, const std::vector<std::uint64_t>& keys,
                              const std::vector<std::size_t>& chosen, ChunkTable& chunks) {
  const auto chunks_of = [&](std::size_t array) {
    return std::span(chunks.refs).subspan(layout.first_chunks[array], layout.places_of(array).size());
  };
  List own;
  own.reserve(chosen.size());
  for (const std::size_t array : chosen) own.push_back({keys[array], digest_of(chunks_of(array))});
  if (has_posted_) return {};
  post(own, false);
  if (own.empty()) return {.had_all_ranks = true};
  const auto lists = collect();
  if (lists.empty()) return {};
  Deal result{std::ranges::all_of(lists, &std::optional<List>::has_value), std::vector<bool>(keys.size())};
  if (tracks_.size() > 2 * std::max(keys.size(), Seat::kMostEntries))
    tracks_.clear();  // most are of arrays that are gone

  // The holders of a set of arrays all see just that set, in this order, and so come to the same loads.
  std::map<Seats, std::array<std::uint64_t, Seat::kMostSeats>> loads_bytes;
  std::array<std::size_t, Seat::kMostSeats> positions{};
  std::map<std::size_t, std::pair<Seats, Seats>> news;  // by array: the odd seats, and all that had agreed
  for (std::size_t i = 0; i < own.size(); ++i) {
    Digests digests{};
    for (std::size_t seat = 0; seat < lists.size(); ++seat) {
      if (!lists[seat]) continue;
      const List& list = *lists[seat];
      std::size_t& at = positions[seat];
      while (at < list.size() && list[at].key < own[i].key) ++at;
      if (at < list.size() && list[at].key == own[i].key) digests[seat] = &list[at].digest;
    }
    digests[seat_] = &own[i].digest;
    const std::size_t array = chosen[i];
    const Seats holders = seats_with(own[i].digest, digests);
    deal_array(holders, chunks_of(array), loads_bytes[holders]);
    result.is_divided[array] = std::popcount(holders) > 1;
    if (!result.had_all_ranks) continue;
    Track& track = tracks_[own[i].key];
    const Seats before = track.holders;
    const bool is_plain_case = layout.tree.marks[array] == Mark::replicated ||
                               layout.description.arrays[array].size_bytes() > kBufferBytes;
    if (const Seats odd = learn(track, digests, is_plain_case)) news[array] = {odd, before};
  }
  if (news.empty()) return result;
  const auto& [array, seats] = *news.begin();
  result.divergence =
      explain(layout.description.arrays[array].name, seats.first, seats.second, news.size() - 1);
  return result;
}

// Each holder gets one stretch of the array, and those with the least so far get the chunks that are left
// over.
void Replicas::deal_array(Seats holders, std::span<ChunkRef> chunks,
                          std::span<std::uint64_t> loads_bytes) const {
  std::array<std::size_t, Seat::kMostSeats> all{};
  std::size_t count = 0;
  for_each_seat(holders, [&](std::size_t seat) { all[count++] = seat; });
  const auto seats = std::span(all).first(count);
  std::ranges::sort(seats, {}, [&](std::size_t seat) { return std::pair(loads_bytes[seat], seat); });
  auto chunk = chunks.begin();
  for (std::size_t i = 0; i < count; ++i) {
    for (auto left = even_split(std::ssize(chunks), std::ssize(seats), static_cast<std::int64_t>(i)).size;
         left > 0; --left, ++chunk) {
      loads_bytes[seats[i]] += chunk->size_bytes;
      if (seats[i] == seat_) continue;
      chunk->place = ChunkRef::Place::borrowed;
      chunk->offset = ranks_[seats[i]];
    }
  }
}

Replicas::Seats Replicas::learn(Track& track, const Digests& digests, bool is_plain_case) const {
  const Hash& own = *digests[seat_];
  const Seats holders = seats_with(own, digests);
  const bool agrees = std::popcount(holders) > 1;

  Seats listed = 0;
  Seats most = 0;  // the largest group that still agrees
  for_each_seat(track.is_trusted ? track.holders : 0, [&](std::size_t seat) {
    if (digests[seat] == nullptr) return;
    listed |= 1U << seat;
    const Seats alike = seats_with(*digests[seat], digests) & track.holders;
    if (std::popcount(alike) > std::popcount(most)) most = alike;
  });
  // Where each of several ranks has gone its own way, that is the algorithm's doing.
  const bool is_fault = most != listed && (std::popcount(most) > 1 || std::popcount(listed) == 2);
  const bool is_news = is_fault && saves_ >= track.quiet_until;
  if (most != listed) track.quiet_until = saves_ + kQuietSaves;

  const bool has_twin = std::ranges::count(digests, nullptr) + 1 < std::ssize(digests);
  const bool is_new = track.holders == 0;
  track.period = agrees                ? 1
                 : is_new && !has_twin ? kLonePeriod
                                       : std::max(track.period, std::min(2 * track.period, kLongestPeriod));
  track.is_trusted =
      agrees && (is_plain_case || (track.holders == holders && (track.is_trusted || track.digest != own)));
  track.holders = holders;
  track.digest = own;
  if (!is_news) return 0;
  return 2 * std::popcount(most) > std::popcount(listed) ? listed & ~most : listed;
}

std::string Replicas::explain(const std::string& name, Seats odd, Seats all, std::size_t others) const {
  std::vector<std::string> numbers;
  for_each_seat(
      odd, [&](std::size_t seat) { numbers.push_back(cat("rank ", session_.rank_in_job(ranks_[seat]))); });
  return cat("replicas that had agreed differ at step ", id_.step, ": ", path_label(name),
             odd == all ? " differs between " : " differs from the others on ", join(numbers, " and "),
             others > 0 ? cat(", and ", others, " more tensors differ") : "",
             ". Each rank's own is saved. Unless the algorithm lets them drift, as local SGD does, suspect a "
             "faulty device");
}

}  // namespace ckptd
