#include "daemon/core/upkeep/node_transfers.hpp"

#include <algorithm>
#include <filesystem>

#include "daemon/core/base/log.hpp"
#include "daemon/core/upkeep/remote_context.hpp"
#include "remote/relay.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr double kLookPeriod_s = 0.5;
// The last upload of a job begins when its trainers have gone.
constexpr double kHelpAfterTrainer_s = 60;

void check_is_within_run(const std::string& path) {
  const std::filesystem::path parts(path);
  if (parts.is_absolute() || path.find_first_of(std::string_view("\n\0", 2)) != std::string::npos ||
      std::find(parts.begin(), parts.end(), "..") != parts.end())
    fail(ErrorCode::invalid_argument, in_quotes(path), " is not within the run");
}

void transfer(const protocol::Transfer& request, const RunTarget& target, remote::Monitor& monitor) {
  using Verb = protocol::Transfer::Verb;
  remote::check_run_id(target.remote_id);
  remote::Rclone rclone(
      target.config.remote,
      request.folder.empty() ? target.remote_id : cat(target.remote_id, '/', request.folder),
      target.directory->get(), target.config.disk.umask, monitor);
  if (request.verb == Verb::upload) rclone.upload(request.local, "", request.paths);
  if (request.verb == Verb::download) rclone.download(request.paths, request.local);
  if (request.verb == Verb::remove) rclone.remove(request.paths);
  if (request.verb == Verb::list) replace_hint(*target.disk, request.local, encode(rclone.list()));
}

}  // namespace

void NodeTransfers::start(const protocol::Transfer& request, const Reply& reply) {
  constexpr std::size_t kMostRequests = 8;
  if (target_.config.remote.url.empty() || target_.is_copy())
    fail(ErrorCode::invalid_argument,
         "this node's config has no remote.url, and rank 0's has. Give all the same");
  if (requests_.size() == kMostRequests) fail(ErrorCode::busy, "too many transfers are under way");
  check_is_within_run(request.local);
  check_is_within_run(request.folder);
  std::ranges::for_each(request.paths, check_is_within_run);
  const auto monitor = requests_.emplace(requests_.end());
  services_.background([request, target = target_, monitor] { transfer(request, target, *monitor); },
                       [this, monitor, reply](const std::exception_ptr& error) {
                         requests_.erase(monitor);
                         reply.done_or(error);
                       });
}

void NodeTransfers::cancel_requests() {
  for (remote::Monitor& monitor : requests_) monitor.cancelled = true;
}

void NodeTransfers::abandon() {
  cancel_requests();
  helper_.cancelled = true;
}

bool NodeTransfers::may_be_asked_for_packs() const {
  const protocol::Placement& place = target_.place;
  return !target_.config.remote.url.empty() && !place.own_disks && !target_.is_copy() && target_.rank != 0 &&
         !place.node_ranks.empty() && target_.rank == place.node_ranks[0] &&
         (trainer_.is_present() || services_.now_s() - trainer_.changed_at_s() < kHelpAfterTrainer_s);
}

void NodeTransfers::advance(bool exiting) {
  if (is_helping_ || exiting || services_.now_s() - looked_at_s_ < kLookPeriod_s || !may_be_asked_for_packs())
    return;
  is_helping_ = true;
  looked_at_s_ = services_.now_s();
  services_.background(
      [this, target = target_] {
        const auto request = remote::read_pack_request(*target.disk);
        if (!request || std::exchange(served_token_, request->token) == request->token) return;
        remote::serve_pack_request(*target.disk, *request, {target.place.node_ranks, target.world_size},
                                   helper_, [&] { return remote_context(target, helper_); });
      },
      [this](const std::exception_ptr& error) {
        is_helping_ = false;
        if (error)
          log::warning(target_.label,
                       ": leaves its upload to rank 0: ", protocol::failure_from(error).message);
      });
}

std::uint64_t NodeTransfers::beats() const {
  std::uint64_t total = helper_.progress;
  for (const remote::Monitor& monitor : requests_) total += monitor.beats;
  return total;
}

}  // namespace ckptd
