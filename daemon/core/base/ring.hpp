#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "common/ipc/slot.hpp"
#include "common/os/numa.hpp"
#include "daemon/core/base/strand.hpp"

namespace ckptd {

// The daemon's side of one ring: it makes, adopts and frees the slots and the pool's segments.
class Ring {
 public:
  // `changed(error)` is called when some have come or gone, or one could not be made.
  Ring(const Services& services, std::uint64_t key, std::function<void(const std::string&)> changed)
      : key_(key), changed_(std::move(changed)), strand_(services) {}

  [[nodiscard]] std::vector<SlotView> snapshots() const { return ready_slots(slots_); }
  [[nodiscard]] std::optional<SlotView> newest() const;
  [[nodiscard]] std::optional<SnapshotHeader> newest_header() const;
  // The floor and the snapshots above it: all that a restart may need.
  [[nodiscard]] std::vector<SlotView> essential() const { return floor_and_above(slots_); }
  // Whether `test(state)` holds for some owed snapshot.
  template <class Test>
  [[nodiscard]] bool any_owed(Test test) const {
    const auto views = snapshots();
    return std::any_of(views.begin(), views.end(),
                       [&test](const SlotView& view) { return view.state.owed && test(view.state); });
  }
  // Whether it owes an emergency save.
  [[nodiscard]] bool is_urgent() const {
    return any_owed([](const SlotState& state) { return state.urgent; });
  }
  [[nodiscard]] std::vector<Fd> descriptors() const;
  // Changes when those do.
  [[nodiscard]] std::uint64_t fingerprint() const;
  // The number of its slots.
  [[nodiscard]] std::size_t size() const { return slots_.size(); }
  [[nodiscard]] bool is_empty() const { return slots_.empty() && segments_.empty(); }
  [[nodiscard]] const Segments& segments() const { return segments_; }
  [[nodiscard]] const protocol::Grant& grant() const { return grant_; }
  // For which the grant was made.
  [[nodiscard]] const protocol::Demand& demand() const { return demand_; }
  [[nodiscard]] std::uint64_t progress() const { return progress_; }
  [[nodiscard]] bool is_working() const { return strand_.is_working(); }

  [[nodiscard]] std::uint64_t resident_bytes() const;
  // The most that the ring would hold while it changes over to that grant.
  [[nodiscard]] std::uint64_t cost(const protocol::Grant& grant) const;
  // What counts against the memory budget.
  [[nodiscard]] std::uint64_t charge() const { return std::max(resident_bytes(), cost(grant_)); }

  // For the memory that is made from now on.
  void place_on(numa::Node node) { node_ = node; }
  void set_grant(protocol::Grant grant, const protocol::Demand& demand);
  // The next trainer has to ask anew.
  void revoke_grant() { grant_.slots = 0; }
  // Takes back the slots and segments that a trainer kept while it had no daemon.
  void adopt(std::vector<Fd> blocks);
  // Moves towards the grant, as far as the slots in use allow. Only the trainer makes the pool smaller.
  void advance();
  // For when the trainer is gone: a slot that it was filling holds nothing, and its stream has ended.
  void abandon_captures();
  // Empties the slot, unless its snapshot is owed or being read.
  static void forget(const SlotView& snapshot);
  // Gives up the grant, and frees all that is not in use.
  void shrink(bool keep_newest);

 private:
  void retire(const std::function<bool(const Slot&)>& unwanted, bool keep_newest);
  void retire_unused_segments();
  void free_retired_segments();
  void discard(const std::shared_ptr<Block>& block);
  void make_next();
  template <class Kind>
  void make(std::uint64_t size_bytes, std::function<void(std::shared_ptr<Kind>)> on_made);

  std::uint64_t key_;
  std::function<void(const std::string&)> changed_;
  std::vector<std::shared_ptr<Slot>> slots_;
  Segments segments_;
  protocol::Grant grant_;
  protocol::Demand demand_;
  numa::Node node_;
  bool making_ = false;
  std::atomic<std::uint64_t> progress_ = 0;
  Strand strand_;
};

}  // namespace ckptd
