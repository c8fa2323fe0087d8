#include <set>

#include "cli/cli.hpp"
#include "store/format/catalog.hpp"
#include "store/format/files.hpp"

namespace ckptd::cli {

int rm(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  Archive archive(disk);
  auto access = lock_for_deleting(archive, *disk);
  std::set<CheckpointId> ids;
  for (const std::string& name : arguments.checkpoints) {
    const CheckpointId id = find_checkpoint(*disk, name, Search::exact_anywhere);
    if (read_marks(*disk, id).pinned)
      fail(ErrorCode::invalid_argument, id.name(), " is pinned, so nothing was removed. Unpin it first");
    ids.insert(id);
  }
  // They must leave the remote too, or a restore would fetch them again.
  const bool mirrored = disk->exists(paths::kCatalog);
  for (const CheckpointId& id : mirrored ? ids : std::set<CheckpointId>())
    set_note(*disk, id.name(), kDroppedNote, true);
  remove_and_report(access, {ids.begin(), ids.end()}, arguments);
  if (mirrored && !arguments.json)
    print_line("the remote follows at the next `ckpt push`, or when a job opens the run");
  return 0;
}

}  // namespace ckptd::cli
