#include "libclient/peers/inventory.hpp"

#include <algorithm>

#include "store/disk/view.hpp"
#include "store/format/attempt.hpp"
#include "store/format/shares.hpp"

namespace ckptd {
namespace {

// A step that lacks parts matters only until a later attempt has a checkpoint.
constexpr std::uint32_t kAttendedAttempts = 32;

auto identity_of(const KnownStep& step) { return std::pair(step.id, step.nonce); }

void add_nodes(std::vector<std::uint32_t>& nodes, const std::vector<std::uint32_t>& more) {
  nodes.insert(nodes.end(), more.begin(), more.end());
  std::ranges::sort(nodes);
  nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
}

void add_share(std::vector<KnownShare>& shares, KnownShare share) {
  const auto found = std::ranges::find(shares, share.ranks, &KnownShare::ranks);
  if (found == shares.end()) return shares.push_back(std::move(share));
  add_nodes(found->nodes, share.nodes);
  add_nodes(found->damaged_on, share.damaged_on);
  if (!found->on_remote) found->on_remote = std::move(share.on_remote);
  found->healthy = found->healthy && share.healthy;
}

void list_folder(const PeerContext& context, const std::string& name, const std::vector<CheckpointId>* ids,
                 Inventory& found) {
  const auto folder = folder_of(context.disk, name);
  for (const auto& [id, marks] : read_all_marks(*folder)) found.add_marks(id, marks);
  const auto damaged = damaged_packs(*folder);
  for (const CheckpointId& id : ids != nullptr && damaged.empty() ? *ids : list_checkpoints(*folder)) {
    try {
      const auto record = read_record(*folder, id);
      if (!record) continue;
      KnownStep step = KnownStep::of(*record);
      step.shares[0].nodes = {context.topology.own_node()};
      if (std::ranges::any_of(record->packs,
                              [&damaged](const auto& pack) { return damaged.contains(pack.first); }))
        step.shares[0].damaged_on = step.shares[0].nodes;
      step.has_copies = step.was_copied = !name.empty();
      found.add(std::move(step));
    } catch (const CorruptCheckpoint& error) {
      found.faults.push_back({id, cat("on the node of rank ", context.rank(), ", ", error.what())});
    }
  }
}

}  // namespace

KnownStep KnownStep::of(const Record& record) {
  return {.id = record.id,
          .nonce = record.nonce,
          .job_size = record.size_of_job(),
          .shares = {{record.ranks(), {}, {}, {}, record.healthy, record.raw_bytes, record.written_bytes}},
          .record_rank = record.ranks().first(),
          .record = record.serialize()};
}

void KnownStep::add(KnownStep other) {
  in_memory.add(other.in_memory);
  was_whole = was_whole || other.was_whole;
  has_copies = has_copies || other.has_copies;
  was_copied = was_copied || other.was_copied;
  if (metadata.empty()) std::tie(time, metadata) = std::tie(other.time, other.metadata);
  for (KnownShare& share : other.shares) add_share(shares, std::move(share));
  if (other.record_rank >= record_rank) return;
  std::tie(record_rank, record, parsed) = std::tie(other.record_rank, other.record, other.parsed);
}

RankSet KnownStep::ranks_where(const std::function<bool(const KnownShare&)>& test) const {
  RankSet ranks;
  for (const KnownShare& share : shares) {
    if (test(share)) ranks.add(share.ranks);
  }
  return ranks;
}

RankSet KnownStep::stored() const {
  return ranks_where([](const KnownShare& share) { return !share.nodes.empty() || share.on_remote; });
}

RankSet KnownStep::missing() const {
  RankSet ranks = stored();
  ranks.add(in_memory);
  return ranks.missing(job_size);
}

Record KnownStep::whole_record() const {
  if (!parsed) parsed = std::make_shared<Record>(Record::parse(record, "another node's record"));
  Record whole = *parsed;
  whole.raw_bytes = whole.written_bytes = 0;
  RankSet counted;
  for (const KnownShare& share : shares) {
    whole.healthy = whole.healthy && share.healthy;
    if (counted.contains(share.ranks.first())) continue;
    counted.add(share.ranks);
    whole.raw_bytes += share.raw_bytes;
    whole.written_bytes += share.written_bytes;
  }
  return whole;
}

void Inventory::add(KnownStep step) {
  const auto place = std::ranges::lower_bound(steps, identity_of(step), {}, identity_of);
  if (place != steps.end() && identity_of(*place) == identity_of(step)) return place->add(std::move(step));
  steps.insert(place, std::move(step));
}

void Inventory::add_marks(const CheckpointId& id, const Marks& more) {
  auto place = std::ranges::lower_bound(marks, id, {}, &Marked::id);
  if (place == marks.end() || place->id != id) place = marks.insert(place, {id, {}});
  place->marks.add(more);
}

void Inventory::add(Inventory other) {
  for (KnownStep& step : other.steps) add(std::move(step));
  for (const auto& [id, more] : other.marks) add_marks(id, more);
  for (const auto& [nonce, ranks] : other.attendance) {
    const auto found = std::ranges::find(attendance, nonce, &Attendance::nonce);
    (found != attendance.end() ? *found : attendance.emplace_back(Attendance{nonce})).ranks += ranks;
  }
  faults.insert(faults.end(), other.faults.begin(), other.faults.end());
  stale_attempt = std::max(stale_attempt, other.stale_attempt);
  is_incomplete = is_incomplete || other.is_incomplete;
}

const KnownStep* Inventory::find_whole(const CheckpointId& id) const {
  for (auto step = std::ranges::lower_bound(steps, id, {}, &KnownStep::id);
       step != steps.end() && step->id == id; ++step) {
    if (step->missing().empty()) return &*step;
  }
  return nullptr;
}

Marks Inventory::marks_of(const CheckpointId& id) const {
  const auto place = std::ranges::lower_bound(marks, id, {}, &Marked::id);
  return place != marks.end() && place->id == id ? place->marks : Marks{};
}

std::map<CheckpointId, Entry> Inventory::entries(const std::function<bool(const KnownStep&)>& test) const {
  std::map<CheckpointId, Entry> found;
  for (const KnownStep& step : steps) {
    if (!step.shares.empty() && test(step))
      found.emplace(step.id, Entry{step.whole_record(), marks_of(step.id)});
  }
  return found;
}

// If all of its attempt's directories are here, what they lack was never written.
bool Inventory::is_loss(const KnownStep& step) const {
  const auto present = std::ranges::find(attendance, step.nonce, &Attendance::nonce);
  return step.was_whole ||
         (!step.shares.empty() && (present == attendance.end() || present->ranks < step.job_size));
}

std::vector<protocol::Holding> list_holdings(Session& session, const std::optional<CheckpointId>& id) {
  auto answer = session.request(protocol::ListHoldings{id}, "the daemon to list its snapshots");
  return std::move(answer_of<protocol::Holdings>(answer).snapshots);
}

std::optional<std::pair<SlotView, Segments>> map_holding(Session& session, const protocol::Holding& holding) {
  RingView ring;
  ring.map(session.request(protocol::Borrow{.ring = holding.ring}, "the daemon to hand over a ring").fds);
  for (const SlotView& view : ready_slots(ring.slots)) {
    const auto header = view.slot->header(holding.sequence);
    if (header && header->id == holding.header.id && header->nonce == holding.header.nonce)
      return std::pair(view, std::move(ring.segments));
  }
  return std::nullopt;
}

Inventory list_memory(const PeerContext& context, std::uint32_t stale_attempt, bool with_metadata) {
  Session& session = context.session;
  const std::uint32_t own_attempt = session.opened().attempt.number;
  Inventory found{.stale_attempt = stale_attempt};
  std::set<std::pair<CheckpointId, bool>> checked;
  for (const protocol::Holding& holding : list_holdings(session)) {
    const SnapshotHeader& header = holding.header;
    const bool is_copy = holding.role != protocol::Role::own;
    const bool is_earlier = header.id.attempt < own_attempt;
    // The rings of ranks that have not come back to this node were not checked when the run was opened.
    if (is_earlier && !is_copy && holding.is_newest &&
        checked.emplace(header.id, holding.is_durable).second &&
        !knows_snapshot(*context.disk, header, holding.is_durable))
      found.stale_attempt = std::max(found.stale_attempt, header.id.attempt);
    if (header.id.attempt <= stale_attempt) continue;
    KnownStep step{header.id,
                   header.nonce,
                   header.world_size,
                   RankSet({&header.rank, 1}),
                   !holding.is_tentative,
                   is_copy,
                   is_copy && !holding.is_tentative};
    if (const auto ring = with_metadata && header.rank == 0 ? map_holding(session, holding) : std::nullopt) {
      step.time = header.time;
      failure_in([&] { step.metadata = ring->first.slot->snapshot(ring->second).description.metadata; });
    }
    found.add(std::move(step));
  }
  return found;
}

Inventory list_disk(const PeerContext& context, const std::vector<CheckpointId>* ids) {
  Inventory found;
  for (const std::string& name : folders_of_node(*context.disk)) list_folder(context, name, ids, found);
  const std::uint32_t newest = context.session.opened().attempt.number;
  for (std::uint32_t number = newest - std::min(newest, kAttendedAttempts); ids == nullptr && number < newest;
       ++number) {
    if (const auto attempt = Attempt::read(*context.disk, number))
      found.attendance.push_back({attempt->nonce, attempt->world_size});
  }
  return found;
}

}  // namespace ckptd
