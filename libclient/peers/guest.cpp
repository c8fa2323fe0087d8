#include "libclient/peers/guest.hpp"

#include <algorithm>

#include "common/os/scope.hpp"

namespace ckptd {
namespace {

// Whether the table leaves to the keeper's own state all but what ranks of a data-parallel job differ in,
// such as generators and buffers.
bool is_mostly_replica(const Contents& offer, const std::vector<ChunkPlace>& places,
                       const ChunkTable& table) {
  const bool has_own_shard = std::ranges::any_of(places, [&](const ChunkPlace& place) {
    const Array& array = offer.description.arrays[place.array];
    return !table.refs[place.index].is_borrowed() && !array.full_shape.empty() &&
           array.shape != array.full_shape;
  });
  const std::uint64_t raw_bytes = offer.description.raw_bytes();
  const std::uint64_t held_bytes = table.held_bytes();
  return !has_own_shard && held_bytes < raw_bytes &&
         held_bytes <= std::max<std::uint64_t>(kMiB, raw_bytes / 100);
}

}  // namespace

std::optional<SlotView> find_step(const Session& session, const CheckpointId& id) {
  const auto views = session.snapshots();
  const auto found = std::find_if(views.rbegin(), views.rend(), [&id](const SlotView& view) {
    const auto header = view.slot->header(view.state.sequence);
    return header && header->id == id;
  });
  return found == views.rend() ? std::nullopt : std::optional(*found);
}

Session& Guest::session() {
  if (session_) return *session_;
  session_ = connect_();
  room_.emplace(*session_, context_.warn, Room::Duty::holds_copies);
  if (const auto views = session_->snapshots(); !views.empty()) last_sequence_ = views.back().state.sequence;
  return *session_;
}

ChunkTable Guest::plan(const Contents& offer, const std::vector<ChunkPlace>& places,
                       const ChunkIndex& own) const {
  ChunkTable table;
  for (const ChunkPlace& place : places) {
    const Contents::Item& item = offer.chunks[place.index];
    ChunkRef& ref =
        table.refs.emplace_back(ChunkRef{.size_bytes = static_cast<std::uint32_t>(place.size_bytes)});
    ref.set_facts({item.hash, item.has_nonfinite});
    // The copy of the lender's snapshot comes to this node too.
    if (!item.lender && !(is_sparing() && own.contains(item.hash))) continue;
    ref.place = ChunkRef::Place::borrowed;
    ref.offset = is_sparing() ? context_.rank() : *item.lender;
  }
  return table;
}

void Guest::share_with_floor(ChunkTable& table) {
  const RingView ring = session_->ring();
  const auto floor = survey_slots(ring.slots).floor;
  ChunkTable before;
  if (floor) failure_in([&] { before = floor->slot->table(ring.segments); });
  const ChunkIndex index = index_by_hash(before);
  for (ChunkRef& ref : table.refs) {
    if (ref.is_borrowed()) continue;
    const auto found = index.find(ref.hash);
    const ChunkRef* twin = found != index.end() ? &before.refs[found->second] : nullptr;
    const bool is_unchanged = twin != nullptr && !twin->is_borrowed() && twin->size_bytes == ref.size_bytes;
    table.changed_bytes += is_unchanged ? 0 : ref.size_bytes;
    if (!is_unchanged || !room_->pool().may_share(*before.blocks[twin->block])) continue;
    ref.place = ChunkRef::Place::block;
    ref.block = table.number_of(before.blocks[twin->block]);
    ref.offset = twin->offset;
  }
}

CopyOutcome Guest::receive(const Contents& offer, const MemoryPart& own, bool waits_for_room,
                           PartClient& client) {
  using Outcome = CopyOutcome::Kind;
  auto places = chunk_places(offer.description.arrays);
  const ChunkIndex own_index = index_by_hash(own.table());
  ChunkTable table = plan(offer, places, own_index);
  if (is_sparing() && !is_mostly_replica(offer, places, table)) return {Outcome::is_no_replica};
  if (find_step(session(), offer.header.id)) return {};

  const ChunkTable unshared = table;
  share_with_floor(table);
  std::vector<bool> is_placed;
  for (const ChunkRef& ref : table.refs) is_placed.push_back(ref.place != ChunkRef::Place::none);
  const std::string description = encode(offer.description);
  const AtScopeExit tidy([this] { room_->tidy(); });
  const auto loan =
      room_
          ->take({.need = {description.size() + table.refs.size() * sizeof(ChunkRef), table.held_bytes(),
                           table.changed_bytes, 0, false},
                  .chunks = &table,
                  .patience =
                      [waits_for_room] {
                        return waits_for_room ? Room::Patience::waits : Room::Patience::takes_what_is_free;
                      },
                  .unshare =
                      [&] {
                        table.refs = unshared.refs;
                        for (std::size_t i = 0; i < is_placed.size(); ++i)
                          is_placed[i] = table.refs[i].is_borrowed();
                        return !std::exchange(table.blocks, {}).empty();
                      }})
          .loan;
  if (!loan) return {Outcome::missed};
  std::erase_if(places, [&is_placed](const ChunkPlace& place) { return is_placed[place.index]; });
  try {
    fill(offer, std::move(places), table, own, own_index, client);
  } catch (const CorruptCheckpoint&) {
    return {Outcome::missed};  // the owner has reused its slot
  }
  loan->slot().describe(is_sparing() ? offer.header.in_job() : offer.header, description, table);
  loan->publish({.phase = Phase::ready, .sequence = ++last_sequence_, .tentative = true});
  const protocol::Grant grant = session_->grant();
  if (grant.slots > 1) return {};
  return {Outcome::kept,
          cat("the node of rank ", context_.rank(),
              " has room for only one copy of each snapshot, so a node that is lost while that "
              "is replaced costs the steps since the last checkpoint. The cause: ",
              grant.shortage)};
}

void Guest::fill(const Contents& offer, std::vector<ChunkPlace> places, const ChunkTable& table,
                 const MemoryPart& own, const ChunkIndex& own_index, PartClient& client) const {
  std::erase_if(places, [&](const ChunkPlace& place) {
    const Hash& hash = offer.chunks[place.index].hash;
    const auto found = own_index.find(hash);
    if (found == own_index.end()) return false;
    const ChunkRef& twin = own.table().refs[found->second];
    if (twin.is_borrowed() || twin.size_bytes != place.size_bytes) return false;
    std::ranges::copy(own.table().bytes_of(found->second), table.bytes_of(place.index).begin());
    return hash_of(table.bytes_of(place.index)) == hash;
  });
  client.read_into(owner_, offer, std::move(places), table);
}

void Guest::confirm(const CheckpointId& id) {
  const auto view = session_ ? find_step(*session_, id) : std::nullopt;
  if (view)
    view->slot->update([&view](SlotState& state) {
      return state.holds(view->state.sequence) && std::exchange(state.tentative, false);
    });
}

void Guest::owe(const CheckpointId& id, const Terms& terms) {
  const auto view = session_ ? find_step(*session_, id) : std::nullopt;
  if (view && view->slot->owe(view->state.sequence, terms.cause, terms.protect))
    session_->notify(protocol::Wake{});
}

CheckpointId Guest::floor() const {
  CheckpointId newest;
  for (const auto& [slot, state] : session_ ? session_->snapshots() : std::vector<SlotView>()) {
    const auto header = slot->header(state.sequence);
    if (header && !state.tentative) newest = header->id;
  }
  return newest;
}

void Guest::close(bool is_needed) {
  if (!session_) return;
  const auto session = std::move(session_);
  room_.reset();
  failure_in([&] {
    if (!is_needed && !is_sparing() && context_.own_disks())
      session->request(protocol::Flush{0, true}, "retention to end");
    session->request(protocol::Close{.failed = is_needed}, "the daemon to close the copies");
  });
  session->shut();
}

}  // namespace ckptd
