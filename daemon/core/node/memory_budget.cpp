#include "daemon/core/node/memory_budget.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "daemon/core/base/log.hpp"

namespace ckptd {
namespace {

constexpr std::uint64_t kSlotUnit = 64 * kKiB;

std::uint64_t tight(std::uint64_t size_bytes) { return round_up(size_bytes, kSlotUnit); }
// With some headroom, a state that grows a little needs no new memory.
std::uint64_t roomy(std::uint64_t size_bytes) {
  return size_bytes == 0 ? 0 : tight(size_bytes + size_bytes / 32 + kSlotUnit);
}
std::uint64_t total_of(const protocol::Grant& grant) {
  return grant.slots * grant.slot_bytes + grant.pool_bytes;
}

// The grants for that many slots, the most generous first.
std::array<protocol::Grant, 3> grants_for(const protocol::Demand& demand, std::uint32_t slots,
                                          std::uint64_t present_slot_bytes) {
  const std::uint64_t slot_bytes = std::max<std::uint64_t>(demand.slot_bytes, 1);
  const bool is_reusable = present_slot_bytes >= slot_bytes && present_slot_bytes <= 2 * roomy(slot_bytes);
  const std::uint64_t usual = is_reusable ? present_slot_bytes : roomy(slot_bytes);
  const std::uint64_t pool_bytes = demand.least_pool_bytes(slots);
  return {{{slots, usual, roomy(pool_bytes) + tight(demand.extra_bytes)},
           {slots, usual, roomy(pool_bytes)},
           {slots, tight(slot_bytes), tight(pool_bytes)}}};
}

void sort_longest_idle_first(std::vector<Run*>& runs) {
  std::sort(runs.begin(), runs.end(), [](Run* a, Run* b) { return a->idle_since_s() < b->idle_since_s(); });
}

}  // namespace

void MemoryBudget::configure(const Config::Daemon& config, std::uint64_t total_bytes) {
  budget_bytes_ = config.budget_bytes(total_bytes);
  least_free_bytes_ = config.min_free_share * static_cast<double>(total_bytes);
  ring_lifetime_s_ = config.ring_lifetime_s;
}

std::uint64_t MemoryBudget::reserved_bytes() const {
  std::uint64_t total = 0;
  for (const Run* run : runs_.all()) total += run->ring().charge();
  return total;
}

protocol::Grant MemoryBudget::make_room(const Run& run, const protocol::Demand& demand) {
  if (std::max({demand.slot_bytes, demand.held_bytes, demand.changed_bytes, demand.extra_bytes}) >
      2 * limits::kStateBytes)
    fail(ErrorCode::invalid_argument, "the state is over the limit of ", format_bytes(limits::kStateBytes));
  std::string shortage;
  for (std::uint32_t slots = run.wanted_slots(demand); slots > 0; --slots) {
    // A rank's first two slots go before the copies that it keeps for others.
    const auto share = fair_share(run, slots > 2 || run.is_copy());
    auto grants = grants_for(demand, slots, run.ring().grant().slot_bytes);
    for (protocol::Grant& grant : grants) {
      const bool is_last_resort = slots == 1 && !demand.may_stream;
      if ((share && total_of(grant) > *share && !is_last_resort) || !try_make_room(run, grant)) continue;
      grant.shortage = std::move(shortage);
      return std::move(grant);
    }
    // Where no copies were asked for, the slot that helps them along is not missed.
    if (slots <= run.configured_slots() || run.request().place.copies > 0)
      shortage = explain(run, grants.back());
  }
  if (!demand.may_stream)
    fail(ErrorCode::out_of_memory, run.is_copy() ? "no memory is left for " : "cannot lend a slot of ",
         run.label(), ": ", shortage);
  protocol::Grant window =
      window_for(run, grants_for(demand, 1, run.ring().grant().slot_bytes)[0].slot_bytes);
  try_make_room(run, window);
  window.shortage = std::move(shortage);
  return window;
}

std::optional<std::uint64_t> MemoryBudget::fair_share(const Run& run, bool with_copies) const {
  const std::uint64_t own_bytes = run.ring().demand().held_bytes;
  std::uint64_t asking = 1;
  std::uint64_t taken = 0;
  for (const Run* other : runs_.all()) {
    if (other == &run || other->is_idle()) continue;
    if (other->is_copy() && (!with_copies || other->request().place.copies == 0)) {
      taken += other->ring().charge();
      continue;
    }
    // Ranks that were alike so far will most likely grow alike.
    const std::uint64_t other_bytes = other->ring().demand().held_bytes;
    const bool is_alike =
        other->ring().grant().slots == 0 ||
        (own_bytes > 0 && 4 * std::min(own_bytes, other_bytes) >= 3 * std::max(own_bytes, other_bytes));
    if (other->directory() == run.directory() && other->has_trainer() && is_alike) {
      ++asking;
    } else {
      taken += other->ring().charge();
    }
  }
  return asking == 1 ? std::nullopt
                     : std::optional((budget_bytes_ - std::min(budget_bytes_, taken)) / asking);
}

// The smallest is granted whatever the budget, so that no run can keep another from saving.
protocol::Grant MemoryBudget::window_for(const Run& run, std::uint64_t slot_bytes) const {
  const std::uint64_t left =
      fair_share(run).value_or(budget_bytes_ - std::min(budget_bytes_, taken_bytes(run)));
  const std::uint64_t cells =
      std::clamp<std::uint64_t>(left / 2 / kChunkBytes, StreamWindow::kFewestCells, StreamWindow::kMostCells);
  return {1, slot_bytes, cells * kChunkBytes, true};
}

std::uint64_t MemoryBudget::taken_bytes(const Run& run) const {
  std::uint64_t total = 0;
  for (const Run* other : runs_.all())
    total += other == &run || other->is_idle() ? 0 : other->ring().charge();
  return total;
}

// Frees idle rings only if that is enough.
bool MemoryBudget::try_make_room(const Run& run, const protocol::Grant& grant) {
  // A ring that is to shrink is judged by what it will hold.
  const std::uint64_t cost =
      run.ring().cost(grant) <= run.ring().resident_bytes() ? total_of(grant) : run.ring().cost(grant);
  const std::uint64_t resident = run.ring().resident_bytes();
  std::uint64_t others = 0;
  std::uint64_t promised = 0;  // granted to other runs, whose slots are still being made
  std::vector<Run*> idle;
  for (Run* other : runs_.all()) {
    if (other == &run) continue;
    others += other->ring().charge();
    if (other->has_trainer()) promised += other->ring().charge() - other->ring().resident_bytes();
    if (other->is_idle()) idle.push_back(other);
  }
  sort_longest_idle_first(idle);
  // The budget is a cap, not a promise that the memory is there.
  std::uint64_t available = services_.available_memory_bytes() + resident;
  const auto fits = [&] {
    return others + cost <= budget_bytes_ && (cost <= resident || cost + promised <= available);
  };
  std::size_t evicted = 0;
  for (; !fits() && evicted < idle.size(); ++evicted) {
    others -= idle[evicted]->ring().charge();
    available += idle[evicted]->ring().resident_bytes();
  }
  if (!fits()) return false;
  for (std::size_t i = 0; i < evicted; ++i) idle[i]->free_ring();
  return true;
}

std::string MemoryBudget::explain(const Run& run, const protocol::Grant& grant) const {
  const std::uint64_t cost = total_of(grant);
  const std::string what =
      cat(grant.slots == 1 ? "one slot needs " : cat(grant.slots, " slots need "), format_bytes(cost));
  const auto share = fair_share(run, true);
  if (taken_bytes(run) + cost <= budget_bytes_ && cost <= share.value_or(cost)) {
    return cat(what, ", and only ", format_bytes(services_.available_memory_bytes()),
               " of memory is free. Free some, raise the job's memory limit, or save less");
  }
  constexpr std::size_t kMostNamed = 4;
  std::vector<std::string> holders;
  for (const Run* other : runs_.all()) {
    const std::uint64_t charge = other->ring().charge();
    if (other->directory() == run.directory() || other->is_idle() || charge == 0 ||
        holders.size() == kMostNamed)
      continue;
    holders.push_back(cat(other->label(), " holds ", format_bytes(charge)));
  }
  return cat(what, run.has_other_ranks() ? " for each rank" : "", ", and the node's memory_budget is ",
             format_bytes(budget_bytes_), holders.empty() ? "" : ", of which ", join(holders, " and "),
             ". Raise daemon.memory_budget, or save less");
}

void MemoryBudget::expire_rings() {
  const double now_s = services_.now_s();
  std::vector<Run*> departed;
  for (Run* run : runs_.all()) {
    if (run->has_trainer()) continue;
    if (now_s - run->idle_since_s() > ring_lifetime_s_) run->expire_ring();
    if (!run->ring().is_empty()) departed.push_back(run);
  }
  // While memory is short, one ring goes each second.
  if (departed.empty() || now_s - checked_at_s_ < 1) return;
  checked_at_s_ = now_s;
  const std::uint64_t available = services_.available_memory_bytes();
  if (static_cast<double>(available) >= least_free_bytes_) return;
  sort_longest_idle_first(departed);
  for (Run* run : departed) {
    run->expire_ring();
    if (run->ring().is_empty())
      return log::info(run->label(), ": freed its ring, since only ", format_bytes(available),
                       " of memory is free");
  }
}

}  // namespace ckptd
