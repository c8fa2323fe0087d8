#pragma once

#include <functional>
#include <memory>

#include "libclient/session/pool.hpp"
#include "libclient/session/pool_demand.hpp"
#include "libclient/session/session.hpp"
#include "libclient/session/slot_loan.hpp"
#include "libclient/session/warn.hpp"

namespace ckptd {

// Finds room in the ring for each snapshot: a slot, and places in the pool. It has the daemon resize the ring
// as the snapshots need. For one thread at a time.
class Room {
 public:
  // What a save does when there is no room yet.
  enum class Patience : std::uint8_t { gives_up, takes_what_is_free, waits };

  struct Request {
    protocol::Demand need;
    // Its chunks get their places, and some may have one already. Null if they go in the slot itself.
    ChunkTable* chunks = nullptr;
    // Called before each try, since the grant may change, and the host may save while this waits.
    std::function<Patience()> patience;
    // Takes the places that they already have away from the chunks. Returns whether there were any.
    std::function<bool()> unshare;
    LateAlarm late_alarm = LateAlarm::none;
  };
  struct Taken {
    std::unique_ptr<SlotLoan> loan;    // null when there is no room
    std::optional<ChunkTable> window;  // set when the snapshot has to be streamed
  };

  // What the ring is for, beyond the rank's own restarts.
  enum class Duty : std::uint8_t {
    none,           // it soon lets go of what an earlier job has kept
    tries_to_keep,  // a kept snapshot gives way to any save
    keeps,          // it gives way only to one that must be durable
    holds_copies,   // of another rank's snapshots, whose owner decides what goes to disk
  };

  // While `copies_progress`, a wait for a slot does not time out.
  Room(
      Session& session, Warn warn, Duty duty = Duty::none,
      std::function<bool()> copies_progress = [] { return false; })
      : session_(session),
        warn_(std::move(warn)),
        duty_(duty),
        copies_progress_(std::move(copies_progress)) {}

  // Whatever its patience, it waits for memory that is still being made.
  Taken take(Request request);
  // Has the ring made in the background, unless the present grant will do.
  void reserve(const protocol::Demand& demand, bool wait_for_answer);
  // See PoolDemand.
  void set_hope(std::optional<protocol::Demand> demand) { demand_.set_hope(demand); }
  // For between two captures: gives back the memory that they have not needed, or asks for what was lacking.
  void tidy();

  // Whether a slot could be had without waiting for the disk.
  [[nodiscard]] bool has_free_slot() const;
  [[nodiscard]] const Pool& pool() const { return pool_; }
  // Changes whenever memory is handed out, which may overwrite snapshots that no slot holds.
  [[nodiscard]] std::uint64_t generation() const { return generation_; }

 private:
  void ask(protocol::Demand demand);
  // Sets `missing_bytes` if it found a slot, but not enough of the pool. It takes nothing unless the grant is
  // still of the kind, `streams`, for which the save was decided.
  Taken try_take(Request& request, bool streams, std::uint64_t& missing_bytes);
  [[nodiscard]] bool is_replaceable(const SlotView& floor) const;
  // Empties the slot of the oldest snapshot that may go. Returns whether there was one.
  bool evict(const SlotUse& use, bool even_the_floor) const;
  [[nodiscard]] bool must_keep(const protocol::Grant& grant) const {
    return duty_ == Duty::keeps && grant.slots > 2;
  }
  bool evict_kept(const SlotUse& use, const protocol::Grant& grant, Patience patience) const;
  void demand_write_of(const SlotView& floor);
  void wait_for_writes(Deadline& deadline);
  void warn_of_shortage();

  Session& session_;
  const Warn warn_;
  const Duty duty_;
  std::function<bool()> copies_progress_;
  Pool pool_;
  PoolDemand demand_;
  std::optional<std::pair<protocol::Demand, std::uint64_t>> last_use_;  // with the bytes of the pool in use
  std::uint64_t generation_ = 0;
  std::uint64_t demanded_floor_ = 0;  // the sequence number of one that this has made owed
  std::set<std::uint32_t> warned_of_slots_;
};

}  // namespace ckptd
