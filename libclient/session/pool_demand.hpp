#pragma once

#include <optional>

#include "common/ipc/protocol.hpp"

namespace ckptd {

// Each of the two's larger figures.
protocol::Demand larger_of(const protocol::Demand& a, const protocol::Demand& b);

// Decides when to ask the daemon for a pool of another size. It does no I/O.
class PoolDemand {
 public:
  // What to ask for when the grant does not cover `need`.
  const protocol::Demand& grow(const protocol::Demand& need, bool is_news);
  // After a capture, which with the older snapshots uses that much of the pool. Returns what to ask for now,
  // if anything.
  std::optional<protocol::Demand> review(protocol::Demand need, std::uint64_t used_bytes,
                                         const protocol::Grant& grant, double now_s);
  // A ring that was short of memory asks again now and then.
  std::optional<protocol::Demand> retry(const protocol::Grant& grant, double now_s);
  // What the state may need once its replicas are divided, if it has been counted whole. A ring that streams
  // skips most saves, and would not learn that from them.
  void set_hope(std::optional<protocol::Demand> demand);
  std::optional<protocol::Demand> hope(const protocol::Grant& grant, double now_s);
  void replace(const protocol::Demand& demand) { asked_ = demand; }

 private:
  std::optional<protocol::Demand> ask_unless_lately(const protocol::Demand& demand, double now_s);

  protocol::Demand asked_;
  double asked_at_s_ = 0;
  std::optional<protocol::Demand> hope_;
  double hoped_at_s_ = 0;
  double hope_pause_s_ = 0;  // it doubles with each hope that comes to nothing
  // Of the captures in a row that needed clearly less than the grant.
  std::uint32_t small_captures_ = 0;
  protocol::Demand small_peak_;
  bool has_shrunk_ = false;
  std::uint32_t regrowths_ = 0;
};

}  // namespace ckptd
