#include "cli/cli.hpp"
#include "cli/progress.hpp"
#include "libclient/session/admin.hpp"

namespace ckptd::cli {

int persist(const Arguments& arguments) {
  {
    Progress progress("persisting");
    admin::persist(arguments.directory, [&progress] { progress.pulse(); });
  }
  arguments.json ? print_json(Dict{{"persisted", true}}) : print_line("the newest snapshots are durable");
  return 0;
}

}  // namespace ckptd::cli
