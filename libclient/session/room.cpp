#include "libclient/session/room.hpp"

#include <algorithm>

namespace ckptd {
namespace {

ChunkTable cells_for(const protocol::Grant& grant) {
  const std::size_t count =
      std::clamp<std::uint64_t>(grant.pool_bytes / kChunkBytes, 1, StreamWindow::kMostCells);
  return {.refs = std::vector<ChunkRef>(count, {.size_bytes = kChunkBytes})};
}

bool shares_lost_memory(const ChunkTable& chunks) {
  return std::ranges::any_of(chunks.blocks, [](const auto& block) { return block->is_retired(); });
}

}  // namespace

void Room::ask(protocol::Demand demand) {
  try {
    session_.request(session_.reservation(demand), "the daemon to reserve memory");
  } catch (const Error&) {
    demand_.replace({});  // so that the next request does not repeat what was refused
    throw;
  }
  warn_of_shortage();
}

void Room::reserve(const protocol::Demand& demand, bool wait_for_answer) {
  const bool is_covered = session_.grant().covers(demand);
  const protocol::Demand all = demand_.grow(demand, false);
  if (!is_covered) wait_for_answer ? ask(all) : session_.notify(session_.reservation(all));
}

Room::Taken Room::take(Request request) {
  protocol::Demand& need = request.need;
  if (request.chunks == nullptr && session_.grant().pool_bytes > 0 && !session_.grant().covers(need)) {
    // The pool that was made for ordinary saves must not keep the slots from growing.
    demand_.replace({session_.grant().slot_bytes});
    ask({session_.grant().slot_bytes});
    if (pool_.give_back(session_.ring())) session_.notify(protocol::Wake{});
  }
  Deadline deadline = session_.deadline();
  bool has_asked_for_extra = false;
  for (bool first = true;; first = false) {
    if (!session_.grant().covers(need)) {
      // The cause of a failure from before this call may have passed.
      first ? session_.forget_ring_failure() : session_.raise_ring_failure();
      ask(demand_.grow(need, session_.grant().slots > 0));
      continue;
    }
    warn_of_shortage();
    const bool streams = session_.grant().streams;
    const Patience patience = request.patience();
    if (patience == Patience::gives_up) return {};
    const RingView ring = session_.ring();
    const bool has_one_slot = ring.grant.slots == 1;
    if (const SlotUse use = survey_slots(ring.slots); has_one_slot && evict(use, true)) continue;

    std::uint64_t missing_bytes = 0;
    if (Taken taken = try_take(request, streams, missing_bytes); taken.loan) return taken;
    if (session_.grant().streams != streams) continue;
    const SlotUse use = survey_slots(ring.slots);
    if (missing_bytes > 0 && use.leased > 0) {  // the pool does not grow for a follower
      use.free.back().slot->exchange(use.free.back().state, {.phase = Phase::empty});
      continue;
    }
    const bool is_being_made = missing_bytes > 0 ? !ring.has_whole_pool() : use.taken < ring.grant.slots;
    if (missing_bytes > 0 && !is_being_made && !ring.grant.streams &&
        !std::exchange(has_asked_for_extra, true)) {
      const std::uint64_t least_bytes = need.least_pool_bytes(ring.grant.slots);
      protocol::Demand more = need;
      more.extra_bytes =
          ring.grant.pool_bytes - std::min(ring.grant.pool_bytes, least_bytes) + missing_bytes + kChunkBytes;
      ask(demand_.grow(more, true));
      continue;
    }
    if (missing_bytes > 0 && evict(use, !is_being_made)) continue;
    if (streams && missing_bytes > 0 && !is_being_made && use.taken == 0) {
      // These are left from a small state, and none holds a cell of the window.
      for (const auto& segment : ring.segments) segment->retire();
      session_.notify(protocol::Wake{});
    } else if (is_being_made) {
      if (pool_.give_back(ring) || first) session_.notify(protocol::Wake{});
      session_.pause(deadline, "a free slot");
    } else if (use.taken == 0) {  // the pool is empty, and too cut up
      if (request.unshare()) continue;
      need.held_bytes = std::max(need.held_bytes, ring.grant.pool_bytes) + missing_bytes;
    } else if (!evict_kept(use, ring.grant, patience)) {
      if (use.floor && (has_one_slot || use.taken == 1)) demand_write_of(*use.floor);
      if (patience != Patience::waits) return {};
      wait_for_writes(deadline);
    }
  }
}

Room::Taken Room::try_take(Request& request, bool streams, std::uint64_t& missing_bytes) {
  Taken taken{SlotLoan::try_acquire(session_.slots(), request.need.slot_bytes, request.late_alarm)};
  if (!taken.loan) return {};
  // Only now can the daemon retire no segment any more.
  const RingView ring = session_.ring();
  if (ring.grant.streams != streams) return {};
  Pool::Outcome outcome;
  if (streams && request.need.may_stream) {
    // Segments that were made for something else may not hold all the cells.
    ChunkTable& cells = taken.window.emplace(cells_for(ring.grant));
    while ((outcome = pool_.allocate(ring, cells)).missing_bytes > 0 && ring.has_whole_pool() &&
           cells.refs.size() > 1)
      cells.refs.pop_back();
  } else if (request.chunks != nullptr) {
    if (shares_lost_memory(*request.chunks)) request.unshare();
    outcome = pool_.allocate(ring, *request.chunks);
  }
  missing_bytes = outcome.missing_bytes;
  if (missing_bytes > 0) return {};
  ++generation_;
  // What only a follower's lease keeps in the pool is no reason to ask for more.
  if (survey_slots(ring.slots).leased > 0)
    outcome.used_bytes = std::min(outcome.used_bytes, request.need.least_pool_bytes(ring.grant.slots));
  last_use_.emplace(request.need, outcome.used_bytes);
  return taken;
}

// One that was owed and is no longer, without being durable, has been given up for good.
bool Room::is_replaceable(const SlotView& floor) const {
  const SlotState& state = floor.state;
  return !state.busy() && (state.durable || state.sequence == demanded_floor_ || duty_ == Duty::holds_copies);
}

bool Room::evict(const SlotUse& use, bool even_the_floor) const {
  const auto oldest = std::ranges::find_if(use.free, [](const SlotView& view) { return view.state.ready(); });
  const bool takes_floor = oldest == use.free.end();
  // With older ones still being written, the floor's memory alone would not be enough for long.
  if (takes_floor && !(even_the_floor && use.floor && use.taken == 1 && is_replaceable(*use.floor)))
    return false;
  const SlotView& view = takes_floor ? *use.floor : *oldest;
  view.slot->exchange(view.state, {.phase = Phase::empty});
  return true;
}

// Of two, the older one has its copies, and the newer is getting them. Where the older must stay, the newer
// goes. Elsewhere the older does, or copies that take longer than a step would never be finished.
bool Room::evict_kept(const SlotUse& use, const protocol::Grant& grant, Patience patience) const {
  if (use.kept.empty()) return false;
  const bool waiting_helps = use.taken > use.kept.size() + 1 || (use.floor && use.floor->state.busy());
  if (must_keep(grant) && (patience != Patience::waits || waiting_helps)) return false;
  const SlotView& view = must_keep(grant) ? use.kept.back() : use.kept.front();
  view.slot->exchange(view.state, {.phase = Phase::empty});
  return true;
}

void Room::demand_write_of(const SlotView& floor) {
  if (duty_ == Duty::holds_copies) return;
  if (floor.state.durable || std::exchange(demanded_floor_, floor.state.sequence) == floor.state.sequence)
    return;
  floor.slot->owe(floor.state.sequence, Cause::timed);
  session_.notify(protocol::Wake{});
}

// The oldest snapshot that is owed frees its memory soonest. Asking for it also brings the news if the disk
// fails.
void Room::wait_for_writes(Deadline& deadline) {
  const auto snapshots = session_.snapshots();
  const auto owed = std::ranges::find_if(snapshots, [](const SlotView& view) { return view.state.owed; });
  if (owed == snapshots.end() && copies_progress_()) deadline = session_.deadline();
  if (owed == snapshots.end()) return session_.pause(deadline, "a free slot");
  session_.request(protocol::Flush{owed->state.sequence}, "a free slot");
  deadline = session_.deadline();
}

bool Room::has_free_slot() const {
  const RingView ring = session_.ring();
  // A floor that nobody has asked for yet counts as free: `take` will have it written.
  if (ring.grant.slots == 1)
    return std::ranges::none_of(ring.slots, [](const auto& slot) { return slot->state().busy(); });
  const SlotUse use = survey_slots(ring.slots);
  return ring.grant.slots == 0 || use.taken < ring.grant.slots || !use.free.empty() ||
         (!use.kept.empty() && !must_keep(ring.grant));
}

void Room::tidy() {
  const RingView ring = session_.ring();
  // By the second save, this job has a floor of its own.
  for (const auto& slot : ring.slots) {
    if (duty_ == Duty::none && generation_ > 1)
      slot->update([](SlotState& state) { return std::exchange(state.kept, false); });
  }
  const auto use = std::exchange(last_use_, std::nullopt);
  auto demand = use ? demand_.review(use->first, use->second, ring.grant, session_.wall_s()) : std::nullopt;
  if (auto less = demand_.hope(ring.grant, session_.wall_s())) demand = less;
  if (!demand) demand = demand_.retry(ring.grant, session_.wall_s());
  if (demand) session_.notify(session_.reservation(*demand));
  if (pool_.give_back(ring)) session_.notify(protocol::Wake{});
  warn_of_shortage();
}

void Room::warn_of_shortage() {
  const protocol::Grant grant = session_.grant();
  if (grant.slots == 0 || grant.shortage.empty() || duty_ == Duty::holds_copies ||
      !warned_of_slots_.insert(grant.streams ? 0 : std::min(grant.slots, 2U)).second)
    return;
  const std::string loss =
      grant.streams ? "the state does not fit in memory, so `save` skips all but the steps that are to be "
                      "durable, and waits until those are written"
      : grant.slots == 1
          ? "the ring has room for only one snapshot, so most saves are skipped"
          : cat("the ring has only ", grant.slots, " slots, so more saves are skipped during a write");
  warn_(cat(loss, ". A crash costs ", grant.crash_cost(), ". The cause: ", grant.shortage));
}

}  // namespace ckptd
