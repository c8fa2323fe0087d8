// How the ranks find out which of them share a node, and begin one attempt in all their directories.

#include <algorithm>

#include "libclient/api/open.hpp"
#include "store/disk/view.hpp"
#include "store/format/run_file.hpp"
#include "store/format/shares.hpp"

namespace ckptd {
namespace {

using protocol::Role;

JobNodes meet_nodes(const Group& group, const protocol::Open& request, const Options& options,
                    const Surroundings& around) {
  protocol::Introduced own;
  if (group.size() > 1)
    group.together([&] { own = around.inquire({request.config_text, request.config_name}); });
  JobNodes nodes{Topology::gather(group, own), group.share(own.peers), options.transport, around.threads};
  protocol::PeerConfig& config = nodes.config;
  if (group.any(own.peers.shares_disk != config.shares_disk))
    fail(ErrorCode::invalid_argument,
         "storage.shared is true on some nodes and false on others. Give all the same");
  const std::uint32_t others = nodes.topology.nodes() - 1;
  if (group.size() == 1 || (others == 0 && config.shares_disk)) {
    nodes.transport = {};
  } else if (around.connect_transport) {
    nodes.transport = around.connect_transport();
  }
  const bool is_asked_for = !config.shares_disk || (config.copies > 0 && others > 0);
  if (group.any(!nodes.transport.send || !nodes.transport.receive)) nodes.transport = {};
  if (is_asked_for && !nodes.transport.send) {
    fail(ErrorCode::invalid_argument, config.shares_disk ? "peers.copies" : "storage.shared = false",
         " needs a way to send snapshots between ranks, and this job has none. JAX's coordinator cannot "
         "carry them: "
         "leave that key out, or initialise torch.distributed too. In C++ and C, set `transport`, or `send` "
         "and `receive`");
  }
  if (config.copies > others && group.size() > 1 && group.rank() == 0) {
    options.on_warning(cat("peers.copies is ", config.copies, ", but the job has ",
                           others == 0 ? "no" : cat(others), others > 1 ? " other nodes" : " other node"));
  }
  config.copies = std::min(config.copies, others);
  return nodes;
}

// The request for a ring of that rank's snapshots.
protocol::Open placed(protocol::Open request, const JobNodes& nodes, std::uint32_t rank, Role role) {
  const Topology& topology = nodes.topology;
  protocol::Placement& place = request.place;
  place.role = role;
  place.nodes = topology.nodes();
  place.own_disks = !nodes.config.shares_disk;
  place.is_copied = place.nodes > 1 && nodes.transport.send;
  place.copies = nodes.config.copies;
  if (place.nodes > 1) place.node_ranks = topology.ranks_of(topology.node_of(rank));
  request.rank = rank;
  if (place.nodes > 1 && place.own_disks && role != Role::copy) {
    place.job_size = request.world_size;
    request.rank = topology.index_of(rank);
    request.world_size = place.node_ranks.size();
  }
  return request;
}

// The run is that of the directory which has got furthest. One without checkpoints counts for less, since a
// job may have died while it was opening the run.
void find_run_of_nodes(Disk& disk, const Group& group, bool leads_node, protocol::Placement& place) {
  std::string uuid;
  std::int64_t newest = 0;
  bool has_checkpoints = false;
  group.together([&] {
    if (!leads_node) return;
    uuid = RunFile::read(disk).value_or(RunFile{}).uuid;
    newest = newest_attempt_of_node(disk);
    has_checkpoints = std::ranges::any_of(folders_of_node(disk), [&disk](const std::string& name) {
      return holds_checkpoints(*folder_of(disk, name));
    });
  });
  const std::int64_t weight = (has_checkpoints ? std::int64_t{1} << 32 : 0) + newest;
  const auto most =
      group.max({newest, uuid.empty() ? -1 : weight * std::int64_t{limits::kRanks} + group.rank()});
  place.after_attempt = static_cast<std::uint32_t>(most[0]);
  if (most[1] >= 0)
    place.uuid = group.share(uuid, static_cast<std::uint32_t>(most[1] % std::int64_t{limits::kRanks}));
}

void join_as(protocol::Open& request, const protocol::AttemptKey& attempt) {
  (request.rank == 0 && request.place.role != Role::copy ? request.place.lead : request.join) = attempt;
}

}  // namespace

std::shared_ptr<Client> join_attempt(std::shared_ptr<Disk> disk, Group group, protocol::Open request,
                                     Options options, const Surroundings& around) {
  JobNodes nodes = meet_nodes(group, request, options, around);
  const bool has_shares = !nodes.config.shares_disk && nodes.topology.nodes() > 1;
  if (has_shares) find_run_of_nodes(*disk, group, nodes.topology.leads_node(), request.place);
  protocol::Open own = placed(request, nodes, group.rank(), Role::own);

  // Rank 0 begins the attempt, the first rank of any other directory begins it there, and the rest join it.
  std::unique_ptr<Session> session;
  group.together([&] {
    if (own.rank == 0) around.check_file_system(own.world_size);
    if (group.rank() == 0) session = around.connect(own);
    if (group.rank() == 0 && has_shares) request.place.uuid = RunFile::read(*disk).value_or(RunFile{}).uuid;
  });
  join_as(own, group.share(session ? session->attempt() : protocol::AttemptKey{}));
  if (has_shares) own.place.uuid = request.place.uuid = group.share(request.place.uuid);
  for (const bool leading : {true, false}) {
    if (leading && !has_shares) continue;
    group.together([&] {
      if (!session && (own.rank == 0) == leading) session = around.connect(own);
    });
  }
  const Role role = has_shares && nodes.config.copies > 0 ? Role::durable_copy : Role::copy;
  nodes.connect_guest = [request, nodes, role, connect = around.connect](
                            std::uint32_t owner, const protocol::AttemptKey& attempt) {
    protocol::Open guest = placed(request, nodes, owner, role);
    join_as(guest, attempt);
    return connect(std::move(guest));
  };
  return std::make_shared<Client>(std::move(disk), std::move(session), std::move(group), std::move(nodes),
                                  std::move(options));
}

}  // namespace ckptd
