#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/ipc/slot.hpp"
#include "daemon/core/run/opening.hpp"
#include "daemon/core/run/run_lease.hpp"

namespace ckptd {

// What came of claiming a run's directory for a trainer.
struct RunClaim {
  std::optional<protocol::Retry> retry;  // when set, the run is not free yet, and the rest is unset
  protocol::AttemptKey attempt;
  std::vector<std::string> changed_settings;
  std::vector<SlotView> stale;  // snapshots in the ring that must not be restored
  std::uint32_t stale_attempt = 0;
  std::optional<SnapshotHeader> durable;
  Exposure exposure;
};

// Takes the lease, and reads what the core needs to know of the run. `snapshots` are those that the ring has
// from earlier trainers. Both functions block on the disk.
RunClaim claim_run(RunLease& lease, Opening& opening, const std::vector<SlotView>& snapshots,
                   const RunLease::Clock& wall_s);

// The id and time of the newest checkpoint.
std::optional<SnapshotHeader> read_newest_durable(Disk& disk);

}  // namespace ckptd
