#pragma once

// The remote of a job whose nodes have disks of their own. Each share lies there in a folder of copies, so
// the remote looks like the directory of a node that has everybody's. Rank 0's daemon keeps run.json and the
// claims.

#include "libclient/peers/inventory.hpp"

namespace ckptd {

// For rank 0. It also sets here the marks of the checkpoints that only the remote has.
Inventory list_remote(const PeerContext& context);

// Checks this node's copy of the share, and uploads it: packs, manifests, and last the record.
void upload_share(const PeerContext& context, const Task& task, const KnownStep& step,
                  const KnownShare& share);

// For rank 0, while no node uploads. It removes what the remote has up to `newest`, except the checkpoints
// that are `kept`, and brings the marks of those up to date.
void prune_remote(const PeerContext& context, const std::map<CheckpointId, Marks>& kept,
                  const CheckpointId& newest);

}  // namespace ckptd
