#pragma once

#include <string>
#include <vector>

#include "store/format/history.hpp"

namespace ckptd::exchange {

struct Lineage {
  std::vector<Record> records;     // oldest first
  std::vector<std::string> notes;  // for the user
};

// The last `count` regular, healthy checkpoints that training went through on its way to `last`, which may be
// one of them. What a job abandoned, or an alarm blames, is not among those. Throws if there are too few.
Lineage lineage_of(Disk& disk, const CheckpointId& last, std::size_t count);

}  // namespace ckptd::exchange
