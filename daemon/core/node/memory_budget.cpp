#include "daemon/core/node/memory_budget.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "daemon/core/base/log.hpp"

namespace ckptd {
namespace {

constexpr std::uint64_t kSlotUnit = 64 * kKiB;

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

std::optional<Ring::Grant> MemoryBudget::make_room(const Run& run, std::uint64_t need_bytes) {
  if (need_bytes > 2 * limits::kStateBytes)
    fail(ErrorCode::invalid_argument, "the state is over the limit of ", format_bytes(limits::kStateBytes));
  const std::uint64_t current = run.ring().slot_bytes();
  if (run.ring().granted_slots() > 0 && current >= need_bytes) return std::nullopt;
  const std::uint64_t tight = round_up(std::max<std::uint64_t>(need_bytes, 1), kSlotUnit);
  // With some headroom, a state that grows a little needs no new slots.
  const std::uint64_t roomy = round_up(need_bytes + need_bytes / 32 + kSlotUnit, kSlotUnit);
  const bool reusable = current >= need_bytes && current <= 2 * roomy;
  // Slots beyond two must leave room for the job's other ranks here, which will ask for about as much.
  std::uint64_t asking = 1;
  std::uint64_t taken = 0;
  for (const Run* other : runs_.all()) {
    if (other == &run || other->is_idle()) continue;
    const bool sibling = other->directory() == run.directory() && other->ring().granted_slots() == 0;
    sibling ? ++asking : taken += other->ring().charge();
  }
  for (std::uint32_t slots = run.wanted_slots(); slots >= 2; --slots) {
    if (slots > 2 && asking > 1 && taken + asking * slots * roomy > budget_bytes_) continue;
    for (const std::uint64_t slot_bytes : {reusable ? current : roomy, tight}) {
      if (const Ring::Grant grant{slots, slot_bytes}; try_make_room(run, grant)) return grant;
    }
  }
  refuse(run, tight);
}

// Frees idle rings only if that is enough.
bool MemoryBudget::try_make_room(const Run& run, const Ring::Grant& grant) {
  const std::uint64_t cost = run.ring().cost(grant);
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

void MemoryBudget::refuse(const Run& run, std::uint64_t slot_bytes) const {
  const std::uint64_t cost = run.ring().cost({2, slot_bytes});
  const std::string what = cat("cannot reserve ", format_bytes(cost), " for ", run.label(), " (2 slots of ",
                               format_bytes(slot_bytes), "): ");
  std::uint64_t others = 0;
  std::string holders;
  for (const Run* other : runs_.all()) {
    const std::uint64_t charge = other->ring().charge();
    if (other == &run || other->is_idle() || charge == 0) continue;
    others += charge;
    holders +=
        cat(holders.empty() ? ", of which " : " and ", other->label(), " holds ", format_bytes(charge));
  }
  if (others + cost <= budget_bytes_) {
    fail(ErrorCode::out_of_memory, what, "only ", format_bytes(services_.available_memory_bytes()),
         " of memory is free. Free some, raise the job's memory limit, or save less");
  }
  fail(ErrorCode::out_of_memory, what, "memory_budget is ", format_bytes(budget_bytes_), holders,
       ". Raise daemon.memory_budget, or save less");
}

void MemoryBudget::expire_rings() {
  const double now_s = services_.now_s();
  std::vector<Run*> departed;
  for (Run* run : runs_.all()) {
    if (run->has_trainer()) continue;
    if (now_s - run->idle_since_s() > ring_lifetime_s_) run->expire_ring();
    if (run->ring().size() > 0) departed.push_back(run);
  }
  // While memory is short, one ring goes each second.
  if (departed.empty() || now_s - checked_at_s_ < 1) return;
  checked_at_s_ = now_s;
  const std::uint64_t available = services_.available_memory_bytes();
  if (static_cast<double>(available) >= least_free_bytes_) return;
  sort_longest_idle_first(departed);
  for (Run* run : departed) {
    run->expire_ring();
    if (run->ring().size() == 0)
      return log::info(run->label(), ": freed its ring, since only ", format_bytes(available),
                       " of memory is free");
  }
}

}  // namespace ckptd
