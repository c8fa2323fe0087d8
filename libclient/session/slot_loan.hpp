#pragma once

#include <map>
#include <memory>

#include "common/state/tree_codec.hpp"
#include "libclient/session/copy.hpp"
#include "libclient/session/session.hpp"

namespace ckptd {

// A slot in the `writing` phase. Destroying it unpublished empties the slot.
class SlotLoan {
 public:
  // Null when no slot is free, unless `wait` is set. Either way it waits for slots that are still being made.
  static std::unique_ptr<SlotLoan> acquire(Session& session, std::uint64_t size_bytes, bool wait);
  // Takes an empty slot, or else the oldest snapshot that nobody needs. `taken` counts the slots that cannot
  // be had.
  static std::unique_ptr<SlotLoan> try_acquire(const RingView& ring, std::uint64_t size_bytes,
                                               std::size_t& taken);

  explicit SlotLoan(std::shared_ptr<Slot> slot)
      : slot_(std::static_pointer_cast<ClientSlot>(std::move(slot))) {}
  SlotLoan(const SlotLoan&) = delete;
  SlotLoan& operator=(const SlotLoan&) = delete;
  ~SlotLoan();

  [[nodiscard]] ClientSlot& slot() const { return *slot_; }
  // Memory for the caller to fill.
  Tensor lend(DType dtype, Shape shape);
  // Gives each array its offset, and clears the sources that were lent. Returns the bytes used.
  std::uint64_t place(FlatTree& tree);
  void publish(const SlotState& state);
  // For a slot that a device may yet write to. The daemon replaces it.
  void retire() { slot_->exchange({.phase = Phase::writing}, {.phase = Phase::retired}); }

 private:
  std::shared_ptr<ClientSlot> slot_;
  pid_t process_ = ::getpid();
  std::uint64_t used_bytes_ = 0;
  std::map<const void*, std::uint64_t> lent_;  // with their sizes
  bool published_ = false;
};

// Gives the arrays that have a source their offsets, from `used_bytes` on. Returns the bytes then used.
std::uint64_t place_arrays(FlatTree& tree, std::uint64_t used_bytes);

}  // namespace ckptd
