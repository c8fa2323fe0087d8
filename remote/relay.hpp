#pragma once

// How the nodes of a job that shares a directory each upload their own packs.
//
// Rank 0's daemon still decides what goes, and sends the manifests and the record. It names the packs in
// remote/wanted. The daemon of each other node checks and uploads those that its ranks wrote, and says in
// remote/helpers/ how far it is. Rank 0's daemon sends whatever they do not, so a node that is gone, or has
// no credentials, costs only time.

#include "remote/survey.hpp"

namespace ckptd::remote {

// The ranks on one of a job's nodes.
struct NodeRanks {
  std::vector<std::uint32_t> ranks;  // in order. Empty: the job has one node
  std::uint32_t world_size = 1;

  // Those of an earlier job's ranks are dealt among this one's.
  [[nodiscard]] bool has(std::uint32_t rank) const;
};

// Rank 0's side, for one upload. The request stands while this lives.
class Delegation {
 public:
  // Asks for those of `packs` that other nodes wrote.
  Delegation(Context& context, const CheckpointId& id, const Paths& packs, const NodeRanks& own);
  Delegation(const Delegation&) = delete;
  Delegation& operator=(const Delegation&) = delete;
  ~Delegation();

  [[nodiscard]] bool has(const std::string& pack) const { return packs_.contains(pack); }
  // Waits while they make progress. Returns the packs that they have not uploaded.
  std::set<std::string> wait();

 private:
  Context& context_;
  std::uint64_t token_;
  std::set<std::string> packs_;
};

struct PackRequest {
  std::uint64_t token = 0;
  CheckpointId id;
  Paths packs;
  CKPTD_FIELDS(token, id, packs)
};
// Empty when there is none.
std::optional<PackRequest> read_pack_request(Disk& disk);
// Another node's side. `connect` gives its way to the remote. It tells rank 0 of a failure, and throws it.
void serve_pack_request(Disk& disk, const PackRequest& request, const NodeRanks& own, Monitor& monitor,
                        const std::function<Context()>& connect);

}  // namespace ckptd::remote
