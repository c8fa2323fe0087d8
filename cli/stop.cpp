#include "cli/cli.hpp"
#include "cli/progress.hpp"
#include "libclient/session/admin.hpp"

namespace ckptd::cli {

int stop(const Arguments& arguments) {
  bool stopped = false;
  try {
    Progress progress("persisting");
    stopped = admin::stop(arguments.force, [&progress] { progress.pulse(); });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::io) throw;
    fail(error.code(), error.what(), ". To stop it and lose that snapshot, pass --force");
  }
  arguments.json ? print_json(Dict{{"stopped", stopped}})
                 : print_line(stopped ? "the daemon has stopped" : "no daemon was running");
  return 0;
}

}  // namespace ckptd::cli
