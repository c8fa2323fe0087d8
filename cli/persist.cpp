#include "cli/cli.hpp"
#include "libclient/admin.hpp"

namespace ckptd::cli {

int persist(const Arguments& arguments) {
  admin::persist(arguments.directory);
  arguments.json ? print_json(Dict{{"persisted", true}}) : print_line("the newest snapshots are durable");
  return 0;
}

}  // namespace ckptd::cli
