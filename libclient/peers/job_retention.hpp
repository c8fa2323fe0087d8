#pragma once

// Retention where nodes have disks of their own. No daemon can apply it, since none knows which steps the
// others have, or how they rank. So all ranks work it out alike, from the job's whole history.

#include "libclient/peers/inventory.hpp"

namespace ckptd {

struct RetentionRound {
  const Retention& retention;
  CheckpointId agreed;  // the newest that this job has made durable. Nothing above it is touched
  std::uint32_t copies;
  std::set<CheckpointId> spared;     // for the time being
  std::set<CheckpointId>& unwanted;  // by the trainer. Those that have to wait stay in it
};

// Takes what is to go out of the history.
void apply_retention(Inventory& history, const RetentionRound& round);

// For a node's first rank: removes from its folders what the history no longer has on any node, and gives
// the rest the marks that other nodes have set. `sessions` are those through which daemons write there.
void tidy_folders(const PeerContext& context, const Inventory& history, const RetentionRound& round,
                  const std::map<std::string, Session*>& sessions);

}  // namespace ckptd
