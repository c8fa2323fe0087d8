#pragma once

// Which rank holds which box of each tensor.

#include "ckptd/shards.hpp"
#include "store/format/history.hpp"

namespace ckptd {

// Adds one rank's mesh and boxes. Throws CorruptCheckpoint.
void add_to_layout(std::uint32_t rank, const Description& description, DistributedCheckpoint& checkpoint);

// Sets `mesh` and `tensors`, from one manifest after the other. Throws CorruptCheckpoint.
void read_layout(Disk& disk, const Record& record, DistributedCheckpoint& checkpoint);

}  // namespace ckptd
