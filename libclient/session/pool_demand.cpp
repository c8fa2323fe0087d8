#include "libclient/session/pool_demand.hpp"

#include <algorithm>
#include <cmath>

#include "common/os/limits.hpp"

namespace ckptd {
namespace {

constexpr double kAskPeriod_s = 1;
constexpr double kClearlyLess = 0.93;
constexpr std::uint64_t kLeastGainBytes = kMiB;
constexpr std::uint32_t kPatience = 3;  // captures
// New pages copy some 30 times slower. So a pool that has had to grow back more often than this waits twice
// as long each time before it shrinks again.
constexpr std::uint32_t kFreeRegrowths = 2;
constexpr std::uint32_t kMostDoublings = 10;

}  // namespace

protocol::Demand larger_of(const protocol::Demand& a, const protocol::Demand& b) {
  return {std::max(a.slot_bytes, b.slot_bytes), std::max(a.held_bytes, b.held_bytes),
          std::max(a.changed_bytes, b.changed_bytes), std::max(a.extra_bytes, b.extra_bytes), b.may_stream};
}

const protocol::Demand& PoolDemand::grow(const protocol::Demand& need, bool is_news) {
  if (is_news && std::exchange(has_shrunk_, false)) ++regrowths_;
  small_captures_ = 0;
  // Loans and ordinary saves use the memory in different ways.
  return asked_ = asked_.may_stream == need.may_stream ? larger_of(asked_, need) : need;
}

std::optional<protocol::Demand> PoolDemand::review(protocol::Demand need, std::uint64_t used_bytes,
                                                   const protocol::Grant& grant, double now_s) {
  if (grant.slots == 0) return std::nullopt;
  if (grant.streams) return asked_ = need;
  // While the disk holds an old snapshot, the pool grows a little ahead of what has changed since.
  const std::uint64_t least_bytes = need.least_pool_bytes(grant.slots);
  const std::uint64_t wanted_bytes =
      std::max(least_bytes, used_bytes + std::min(need.changed_bytes, need.held_bytes / 32));
  need.extra_bytes = wanted_bytes - least_bytes;
  const bool is_small =
      static_cast<double>(wanted_bytes) < kClearlyLess * static_cast<double>(grant.pool_bytes) &&
      wanted_bytes + kLeastGainBytes < grant.pool_bytes;
  // It may get the slots that it lacks.
  if (!grant.shortage.empty() && need.least_pool_bytes(2) < asked_.least_pool_bytes(2)) return asked_ = need;
  if (!is_small) {
    small_captures_ = 0;
    return wanted_bytes > grant.pool_bytes ? ask_unless_lately(need, now_s) : std::nullopt;
  }
  small_peak_ = small_captures_++ == 0 ? need : larger_of(small_peak_, need);
  if (small_captures_ <
      kPatience << std::min(regrowths_ - std::min(regrowths_, kFreeRegrowths), kMostDoublings))
    return std::nullopt;
  small_captures_ = 0;
  has_shrunk_ = true;
  return asked_ = small_peak_;
}

std::optional<protocol::Demand> PoolDemand::retry(const protocol::Grant& grant, double now_s) {
  if (grant.slots == 0 || grant.shortage.empty() || asked_.slot_bytes == 0) return std::nullopt;
  return ask_unless_lately(asked_, now_s);
}

void PoolDemand::set_hope(std::optional<protocol::Demand> demand) {
  hope_ = demand;
  if (!demand) hope_pause_s_ = 0;
}

std::optional<protocol::Demand> PoolDemand::hope(const protocol::Grant& grant, double now_s) {
  if (!hope_ || !grant.streams || std::abs(now_s - hoped_at_s_) < hope_pause_s_) return std::nullopt;
  hoped_at_s_ = now_s;
  hope_pause_s_ = 2 * hope_pause_s_ + kAskPeriod_s;
  return asked_ = *std::exchange(hope_, std::nullopt);
}

std::optional<protocol::Demand> PoolDemand::ask_unless_lately(const protocol::Demand& demand, double now_s) {
  if (now_s >= asked_at_s_ && now_s - asked_at_s_ < kAskPeriod_s) return std::nullopt;
  asked_at_s_ = now_s;
  return asked_ = demand;
}

}  // namespace ckptd
