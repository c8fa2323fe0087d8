#pragma once

#include <map>
#include <memory>

#include "common/state/tree_codec.hpp"
#include "libclient/session/copy.hpp"

namespace ckptd {

struct SlotUse {
  std::vector<SlotView> free;  // empty, or with a snapshot that nobody needs; oldest first
  std::size_t leased = 0;      // the number of those that followers are copying, which come last instead
  std::size_t taken = 0;       // the number of those that are busy, hold the floor or are kept
  std::vector<SlotView> kept;  // only for their copies on other nodes; oldest first
  std::optional<SlotView> floor;
};
// For the trainer, between two saves.
SlotUse survey_slots(const std::vector<std::shared_ptr<Slot>>& slots);

// An alarm that is heard only after its step's snapshot has replaced another. A rollback then needs the
// second snapshot before that step's.
enum class LateAlarm : std::uint8_t {
  none,
  possible,  // about this step
  heard,     // about the previous one
};

// A slot in the `writing` phase. Destroying it unpublished empties the slot.
class SlotLoan {
 public:
  // Takes an empty slot, or else that of the oldest snapshot that nobody needs. Null if there is none.
  // A leased one comes last, but for the snapshot that a late alarm needs.
  static std::unique_ptr<SlotLoan> try_acquire(const std::vector<std::shared_ptr<Slot>>& slots,
                                               std::uint64_t size_bytes,
                                               LateAlarm late_alarm = LateAlarm::none);

  explicit SlotLoan(std::shared_ptr<Slot> slot) : slot_(std::move(slot)) {}
  SlotLoan(const SlotLoan&) = delete;
  SlotLoan& operator=(const SlotLoan&) = delete;
  ~SlotLoan();

  [[nodiscard]] Slot& slot() const { return *slot_; }
  // Memory for the caller to fill.
  Tensor lend(DType dtype, Shape shape);
  // Gives each array its offset, and clears the sources that were lent. Returns the bytes used.
  std::uint64_t place(FlatTree& tree);
  void publish(const SlotState& state);
  // For a slot that a device may yet write to. The daemon replaces it.
  void retire() { slot_->exchange({.phase = Phase::writing}, {.phase = Phase::retired}); }

 private:
  std::shared_ptr<Slot> slot_;
  pid_t process_ = ::getpid();
  std::uint64_t used_bytes_ = 0;
  std::map<const void*, std::uint64_t> lent_;  // with their sizes
  bool published_ = false;
};

// Gives the arrays that have a source their offsets, from `used_bytes` on. Returns the bytes then used.
std::uint64_t place_arrays(FlatTree& tree, std::uint64_t used_bytes);

}  // namespace ckptd
