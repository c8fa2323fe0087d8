#include "daemon/core/run/claim.hpp"

#include <functional>

namespace ckptd {

RunClaim claim_run(RunLease& lease, Opening& opening, const std::vector<SlotView>& snapshots,
                   const RunLease::Clock& wall_s) {
  const auto newest =
      snapshots.empty() ? std::nullopt : snapshots.back().slot->header(snapshots.back().state.sequence);
  const std::uint32_t unwritten = newest && !snapshots.back().state.durable ? newest->id.attempt : 0;
  std::function<std::uint32_t()> read_remote;
  if (opening.monitor) read_remote = [&opening, unwritten] { return opening.read_remote(unwritten); };

  RunClaim claim{lease.claim(wall_s, read_remote)};
  if (claim.retry) return claim;
  claim.attempt = lease.attempt();
  claim.changed_settings = lease.changed_settings();
  if (opening.duties.leads_job) claim.exposure = read_exposure(*opening.disk, claim.attempt.number);
  claim.durable = read_newest_durable(*opening.disk);
  // If the user has taken the newest snapshot out of the history, none of the ring may come back.
  if (newest && !lease.recognises(*newest, snapshots.back().state.durable)) claim.stale = snapshots;
  return claim;
}

std::optional<SnapshotHeader> read_newest_durable(Disk& disk) {
  const auto record = newest_record(disk);
  if (!record) return std::nullopt;
  return SnapshotHeader{.id = record->id, .time = record->time};
}

}  // namespace ckptd
