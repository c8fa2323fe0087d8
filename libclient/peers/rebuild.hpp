#pragma once

// After the loss of a node, some shares of the older checkpoints are on too few disks. The first rank of each
// node fetches its part of what is lacking from the nodes that have it.

#include "libclient/peers/inventory.hpp"
#include "libclient/peers/part_client.hpp"

namespace ckptd {

struct LackingCopy {
  PartName share;
  std::uint32_t node;                  // that is to get it
  std::vector<std::uint32_t> holders;  // nodes
  Marks marks;
};

// The same on all ranks, newest first.
std::vector<LackingCopy> plan_rebuild(const Inventory& inventory, const Topology& topology,
                                      std::uint32_t copies);

// Checks it, and commits it to this node's folder for that share. Throws if no holder has it whole.
void rebuild_copy(const PeerContext& context, PartClient& client, const Task& task, const LackingCopy& copy);

}  // namespace ckptd
