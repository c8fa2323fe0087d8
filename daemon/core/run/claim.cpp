#include "daemon/core/run/claim.hpp"

#include <functional>

#include "daemon/core/upkeep/deleter.hpp"
#include "daemon/core/upkeep/space.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

// A lease needs a little space too. So on a full disk, a tighter retention has to come before the claim.
std::optional<protocol::Retry> claim_with_room(const std::function<std::optional<protocol::Retry>()>& claim,
                                               const Opening& opening, const RunLease::Clock& wall_s) {
  const auto retention = opening.retention_asked_for();
  if (!retention) return claim();
  Disk& disk = *opening.disk;
  RunTarget target{.disk = opening.disk,
                   .config = opening.config,
                   .duties = opening.duties,
                   .label = cat("run ", in_quotes(opening.file.id)),
                   .world_size = opening.request.world_size,
                   .deleting_attempt = newest_attempt(disk)};
  target.config.retention = *retention;
  const auto backlog = disk.exists(paths::kCatalog) ? std::make_shared<UploadBacklog>() : nullptr;
  std::optional<protocol::Retry> retry;
  run_with_room([&] { retry = claim(); }, Deleter(target, backlog),
                [&] { return !has_trainer(disk, wall_s()); });
  return retry;
}

}  // namespace

RunClaim claim_run(RunLease& lease, Opening& opening, const std::vector<SlotView>& snapshots,
                   const RunLease::Clock& wall_s) {
  const auto newest =
      snapshots.empty() ? std::nullopt : snapshots.back().slot->header(snapshots.back().state.sequence);
  const std::uint32_t unwritten = newest && !snapshots.back().state.durable ? newest->id.attempt : 0;
  std::function<std::uint32_t()> read_remote;
  if (opening.monitor) read_remote = [&opening, unwritten] { return opening.read_remote(unwritten); };

  RunClaim claim{claim_with_room([&] { return lease.claim(wall_s, read_remote); }, opening, wall_s)};
  if (claim.retry) return claim;
  claim.attempt = lease.attempt();
  claim.changed_settings = lease.changed_settings();
  if (opening.duties.runs_timer) claim.exposure = read_exposure(*opening.disk, claim.attempt.number);
  claim.durable = read_newest_durable(*opening.disk);
  // If the user has taken the newest snapshot out of the history, none of the ring may come back.
  if (newest && !knows_snapshot(*opening.disk, *newest, snapshots.back().state.durable)) {
    claim.stale = snapshots;
    claim.stale_attempt = newest->id.attempt;
  }
  return claim;
}

std::optional<SnapshotHeader> read_newest_durable(Disk& disk) {
  const auto record = newest_record(disk);
  if (!record) return std::nullopt;
  return SnapshotHeader{.id = record->id, .time = record->time};
}

}  // namespace ckptd
