#include "daemon/core/run/opening.hpp"

#include "daemon/core/base/log.hpp"
#include "remote/survey.hpp"

namespace ckptd {

std::uint32_t Opening::read_remote(std::uint32_t unwritten_attempt) {
  if (newest_remote_attempt) return *newest_remote_attempt;
  remote::Context context(disk, directory_fd->get(), config.remote, request.run_id, request.umask, *monitor);
  const auto found = remote::survey(context, {.adopt = true, .unwritten_attempt = unwritten_attempt});
  return newest_remote_attempt.emplace(found.newest_attempt);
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
