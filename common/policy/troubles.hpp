#pragma once

// The stretches of a run's history in which training went wrong. run.json lists them, so that "best",
// "healthy" and a resume after a rollback pass over the states that they spoiled. Nothing here does any I/O.

#include <cstdint>
#include <optional>
#include <vector>

#include "common/state/checkpoint_id.hpp"

namespace ckptd {

// A loss that has not come back after this many steps is taken for the run's new level.
inline constexpr std::int64_t kLongestTrouble = 1000;

// Trouble that comes back within this many steps is the same one.
inline constexpr std::int64_t kTroubleGap = 10;

// From the best to the worst.
enum class Standing : std::uint8_t {
  sound,
  troubled,   // the loss or the gradients had not come back yet
  blamed,     // its update may have caused the trouble, though its own metrics look good
  abandoned,  // by a rollback
};

struct Trouble {
  Cause cause = Cause::none;
  std::int64_t step = 0;  // at which it showed
  // The states from `from` up to, but not with, `until`. A step's loss is computed before its update, so it
  // begins one step before it showed.
  CheckpointId from;
  CheckpointId until;
  std::optional<CheckpointId> rolled_back_to;
  CKPTD_FIELDS(cause, step, from, until, rolled_back_to)
};

struct Troubles {
  static constexpr std::size_t kMost = 256;
  std::vector<Trouble> list;  // oldest first
  CKPTD_FIELDS(list)

  // Drops the oldest when there are too many.
  void add(const Trouble& trouble);
  // For an attempt that is about to save. A run that was copied in part, or cleared by hand, may use an
  // attempt's number again.
  void end_before(std::uint32_t attempt);
  [[nodiscard]] Standing standing_of(const CheckpointId& id) const;
  // Moves the states that stand as badly as `from`, or worse, to the end, and otherwise keeps the order.
  void demote(std::vector<CheckpointId>& ids, Standing from) const;
  // Throws CorruptCheckpoint.
  void validate() const;
};

}  // namespace ckptd
