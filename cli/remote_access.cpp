#include "cli/remote_access.hpp"

#include <sys/stat.h>

#include "common/os/system.hpp"
#include "libclient/session/opening.hpp"

namespace ckptd::cli {
namespace {

std::uint32_t own_umask() {
  const mode_t mask = ::umask(0);
  ::umask(mask);
  return mask;
}

}  // namespace

RemoteChoice::RemoteChoice(const Arguments& arguments) : run_id(arguments.run_id) {
  std::vector<std::string> files = daemon_config_files(environment("CKPTD_CONFIG"));
  if (!arguments.file.empty()) files.push_back(arguments.file);
  config = load_config(files);
  const std::string directory = absolute_path(arguments.directory);
  const auto last =
      ::access(directory.c_str(), F_OK) == 0 ? Catalog::read(*open_disk(directory)) : std::nullopt;
  std::string& url = config.remote.url;
  // The run's own config, which may have overridden the daemon's, is not at hand. Credentials are not
  // recorded.
  const bool named_here =
      !arguments.file.empty() && config.origins["remote.url"].starts_with(arguments.file + ':');
  if (last && !named_here && remote::shown_url(url) != last->url)
    url = remote::is_abridged(last->url) ? "" : last->url;
  if (!arguments.url.empty()) url = arguments.url;
  if (run_id.empty() && last) run_id = last->run_id;

  if (url.empty()) {
    fail(ErrorCode::invalid_argument,
         last ? cat("the credentials of ", in_quotes(last->url), " are not recorded") : "no remote is known",
         ". Give its URL, or a --config that sets remote.url");
  }
  if (const std::string fault = remote::url_fault(url); !fault.empty())
    fail(ErrorCode::invalid_argument, "the URL ", fault);
  if (run_id.empty()) fail(ErrorCode::invalid_argument, "a remote needs the run's id. Pass --run-id");
  remote::check_run_id(run_id);
}

RemoteAccess::RemoteAccess(const std::string& directory, const RemoteChoice& choice, const char* doing)
    : directory_(open_directory(directory)),
      doing_(doing),
      context_(open_disk(duplicate(directory_.get()), directory, choice.config.disk), directory_.get(),
               choice.config.remote, choice.run_id, own_umask(), monitor_) {
  monitor_.on_beat = [this] { (progress_ ? *progress_ : progress_.emplace(doing_)).pulse(); };
}

void RemoteAccess::say(const std::string& line) {
  progress_.reset();
  print_line(line);
}

}  // namespace ckptd::cli
