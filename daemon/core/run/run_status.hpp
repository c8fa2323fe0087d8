#pragma once

#include "ckptd/value.hpp"
#include "daemon/core/commit/persister.hpp"
#include "daemon/core/run/persist_timer.hpp"
#include "daemon/core/upkeep/mirror.hpp"
#include "daemon/core/upkeep/scrubber.hpp"

namespace ckptd {

// The parts of a Run that its status reports on.
struct RunParts {
  const Services& services;
  const RunTarget& target;
  const TrainerLink& trainer;
  const Ring& ring;
  const Persister& persister;
  const PersistTimer& timer;
  const Mirror& mirror;
  const Scrubber& scrubber;
};

// One item of the list `runs` in the daemon's status.
Value run_status(const RunParts& run);

}  // namespace ckptd
