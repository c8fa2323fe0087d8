#include "daemon/core/run/opening.hpp"

#include "daemon/core/base/log.hpp"
#include "remote/survey.hpp"
#include "store/format/files.hpp"

namespace ckptd {

std::optional<Retention> Opening::retention_asked_for() const {
  if (request.resume || !duties.plans_retention) return std::nullopt;
  Config own = config;
  own.retention = file.retention;
  own.origins.clear();
  apply_config(own, request.config_text, request.config_name, ConfigScope::run);
  const auto first = own.origins.lower_bound("retention.");
  if (first == own.origins.end() || !first->first.starts_with("retention.")) return std::nullopt;
  return own.retention;
}

std::uint32_t Opening::read_remote(std::uint32_t unwritten_attempt) {
  if (newest_remote_attempt) return *newest_remote_attempt;
  remote::Context context(disk, directory_fd->get(), config.remote, request.run_id, request.umask, *monitor);
  const auto found = remote::survey(context, {.adopt = true, .unwritten_attempt = unwritten_attempt});
  const auto share = found.files.lower_bound(cat(paths::kCopies, '/'));
  if (!request.place.own_disks && share != found.files.end() &&
      share->first.starts_with(cat(paths::kCopies, '/'))) {
    fail(ErrorCode::invalid_argument, context.rclone.label(),
         " is that of a job with storage.shared = false. Resume with that setting, or choose another run_id");
  }
  return newest_remote_attempt.emplace(found.newest_attempt);
}

std::string folder_for(const protocol::Open& request) {
  const protocol::Placement& place = request.place;
  return place.role == protocol::Role::durable_copy ? paths::copies_of(place.node_ranks.at(0)) : "";
}

Config config_of_known_run(const Config& daemon, const protocol::Open& request) {
  Config config = daemon;
  try {
    apply_config(config, request.config_text, request.config_name, ConfigScope::run);
  } catch (const Error& error) {
    log::warning("retention is off for ", in_quotes(request.path), ": ", error.what());
    config.retention = {.keep_last = INT64_MAX, .keep_protected = INT64_MAX};
    config.remote.url.clear();  // the run may have named another
    config.origins.clear();
  }
  config.disk.umask = request.umask;
  return config;
}

}  // namespace ckptd
