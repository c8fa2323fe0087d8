#pragma once

// Which tensors were finite in a run's first snapshot. Until the run has a healthy checkpoint, only this
// tells weights that have turned to NaN from a mask that always held infinities.

#include <cstdint>
#include <vector>

#include "common/state/description.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

// In both, `nonfinite` holds the indices of the arrays with a NaN or an infinity, in order.

// Each rank has a file of its own. It is not synced, since the ring does not outlive a power cut either.
void write_baseline(Disk& disk, std::uint32_t rank, const Description& description,
                    const std::vector<std::uint32_t>& nonfinite);

// Whether any of those arrays was finite then. False when the file is missing or damaged.
bool was_finite_at_first(Disk& disk, std::uint32_t rank, const Description& description,
                         const std::vector<std::uint32_t>& nonfinite);

}  // namespace ckptd
