#include "daemon/core/node/opener.hpp"

#include <filesystem>
#include <iterator>
#include <utility>

#include "common/state/json.hpp"
#include "daemon/core/commit/committers.hpp"
#include "store/disk/view.hpp"

namespace ckptd {
namespace {

constexpr double kOpeningNoticePeriod_s = 0.5;

void check_open_request(const protocol::Open& request) {
  using protocol::Role;
  const protocol::Placement& place = request.place;
  if (request.rank >= request.world_size || request.size_of_job() > limits::kRanks ||
      request.join.has_value() != (request.rank > 0 || place.role == Role::copy))
    fail(ErrorCode::invalid_argument, "there is no rank ", request.rank, " in a job of ", request.world_size);
  const bool is_share = place.job_size != 0;
  if (place.role > Role::durable_copy || (place.role == Role::durable_copy && !is_share) ||
      (is_share && (!place.own_disks || place.node_ranks.size() != request.world_size)) ||
      place.uuid.size() > limits::kKeyBytes)
    fail(ErrorCode::invalid_argument, "the request does not say where its rank is");
  if (request.run_id.size() > limits::kKeyBytes || request.path.size() > limits::kKeyBytes) {
    fail(ErrorCode::invalid_argument, "the run's id or path is longer than ", limits::kKeyBytes, " bytes");
  }
  bounded_json(from_json(request.settings), "settings");
}

std::string directory_name(const std::string& path) {
  const auto normal = std::filesystem::path(path).lexically_normal();
  return normal.has_filename() ? normal.filename() : normal.parent_path().filename();
}

// Finds out which run the directory holds, and makes it a run if it holds none. It blocks.
void identify_run(Opening& opening, const std::function<double()>& wall_s) {
  const protocol::Open& request = opening.request;
  opening.directory = opening.disk->identity();
  if (const std::string folder = folder_for(request); !folder.empty()) {
    make_folder(*opening.disk, folder);
    opening.disk = folder_of(opening.disk, folder);
  }
  // A way of I/O that is demanded but missing fails here, and not at the first write.
  opening.disk->make_queue(1);
  if (opening.monitor && request.place.uuid.empty() && !RunFile::read(*opening.disk)) opening.read_remote();
  const std::string id = request.run_id.empty() ? directory_name(request.path) : request.run_id;
  opening.file = RunFile::read_or_create(*opening.disk, id, opening.config.retention, wall_s(),
                                         request.resume ? "" : request.place.uuid);
}

}  // namespace

void RunOpener::open(protocol::Open request, std::vector<Fd> fds, const Config& daemon_config,
                     const Reply& reply) {
  const std::ptrdiff_t first_slot = request.has_pidfd ? 2 : 1;
  if (std::ssize(fds) < first_slot)
    fail(ErrorCode::invalid_argument, "the request lacks the run's directory");
  if (runs_.owned_by(*reply.peer) != nullptr || identifying_.contains(reply.peer.get()))
    fail(ErrorCode::invalid_argument, "this connection already has a run");
  check_open_request(request);

  const auto opening = std::make_shared<Opening>(Opening{std::move(request), daemon_config});
  const protocol::Open& asked = opening->request;
  Config& config = opening->config;
  apply_config(config, asked.config_text, asked.config_name, ConfigScope::run);
  config.disk.umask = asked.umask;
  // A lone rank has not asked beforehand.
  if (asked.size_of_job() == 1 && !asked.resume)
    opening->request.place.own_disks = !config.client.peers.shares_disk;
  opening->duties = duties_of(config, asked);
  // A trainer that connects again must get its ring back, whatever has become of the remote.
  if (!config.remote.url.empty() && opening->duties.mirrors && !asked.resume) {
    remote::check_run_id(asked.run_id);
    opening->monitor = std::make_shared<remote::Monitor>();
    remote_waits_.push_back({reply.peer, opening->monitor});
  }
  opening->directory_fd = std::make_shared<const Fd>(duplicate(fds[0].get()));
  if (asked.has_pidfd) opening->pidfd = std::make_shared<const Fd>(duplicate(fds[1].get()));
  opening->disk = services_.open_disk(std::move(fds[0]), asked.path, config.disk);
  reply.peer->watch(asked.process, asked.has_pidfd ? std::move(fds[1]) : Fd());
  opening->slots.assign(std::make_move_iterator(fds.begin() + first_slot),
                        std::make_move_iterator(fds.end()));

  identifying_.insert(reply.peer.get());
  services_.background([opening, wall_s = services_.wall_s] { identify_run(*opening, wall_s); },
                       [this, opening, reply](const std::exception_ptr& error) {
                         identifying_.erase(reply.peer.get());
                         try {
                           if (error) std::rethrow_exception(error);
                           attach(std::move(*opening), reply);
                         } catch (const std::exception&) {
                           reply(protocol::failure_from(std::current_exception()));
                         }
                       });
}

void RunOpener::attach(Opening opening, const Reply& reply) {
  if (runs_.recovering().contains(opening.directory))
    return reply(protocol::Retry{"the daemon is recovering its ring"});
  Run& run = runs_.find_or_add(opening);
  run.attach(std::move(opening), reply);
  // Node::on_gone may have been called before the connection had a run.
  if (reply.peer->is_gone()) run.detach(true);
}

void RunOpener::advance(bool cancel_all) {
  const double now_s = services_.now_s();
  if (remote_waits_.empty() || (!cancel_all && now_s - notified_at_s_ < kOpeningNoticePeriod_s)) return;
  notified_at_s_ = now_s;
  std::erase_if(remote_waits_, [](const RemoteWait& wait) { return wait.monitor.expired(); });
  for (RemoteWait& wait : remote_waits_) {
    const auto monitor = wait.monitor.lock();
    if (!monitor) continue;
    if (cancel_all || wait.peer->is_gone()) monitor->cancelled = true;
    if (const std::uint64_t beats = monitor->beats; std::exchange(wait.beats, beats) != beats)
      wait.peer->send({0, protocol::Wake{}});
  }
}

}  // namespace ckptd
