#pragma once

// A run's checkpoints as its users see them. With `has_remote`, those that only the remote has count too.

#include <optional>
#include <vector>

#include "ckptd/info.hpp"
#include "libclient/session/session.hpp"
#include "store/format/catalog.hpp"

namespace ckptd {

// For a run that was opened with a remote. Throws when there is none.
Catalog read_catalog(Disk& disk);

std::vector<CheckpointInfo> read_history(Disk& disk, bool has_remote = false);
// Both pass over what a rollback has abandoned.
std::optional<CheckpointInfo> latest_among(Disk& disk, const std::vector<CheckpointInfo>& infos);
std::optional<CheckpointInfo> read_latest(Disk& disk, bool has_remote = false);
// Damaged ones count.
bool has_any_checkpoint(Disk& disk, bool has_remote);

// Empty unless that snapshot has been committed.
std::optional<CheckpointInfo> info_of_commit(Disk& disk, const Session& session, const Ticket& ticket);

// For one that is not durable.
CheckpointInfo info_of_snapshot(const SnapshotHeader& header, const Description& description);

}  // namespace ckptd
