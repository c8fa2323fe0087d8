#include <set>

#include "cli/cli.hpp"

namespace ckptd::cli {

int rm(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  Archive archive(disk);
  auto access = lock_for_deleting(archive, *disk);
  std::set<CheckpointId> ids;
  for (const std::string& name : arguments.checkpoints) {
    const CheckpointId id = find_checkpoint(*disk, name, true);
    if (read_marks(*disk, id).pinned)
      fail(ErrorCode::invalid_argument, id.name(), " is pinned, so nothing was removed. Unpin it first");
    ids.insert(id);
  }
  remove_and_report(access, {ids.begin(), ids.end()}, arguments);
  return 0;
}

}  // namespace ckptd::cli
