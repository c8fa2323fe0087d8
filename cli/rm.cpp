#include <set>

#include "cli/cli.hpp"
#include "common/os/system.hpp"
#include "store/disk/view.hpp"
#include "store/format/attempt.hpp"
#include "store/format/catalog.hpp"
#include "store/format/files.hpp"
#include "store/format/shares.hpp"

namespace ckptd::cli {

int rm(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  const bool drains = is_draining(*disk, wall_seconds());
  Archive archive(disk, drains);
  auto access = drains ? archive.lock(60) : lock_for_deleting(archive, *disk);
  std::set<CheckpointId> ids;
  for (const std::string& name : arguments.checkpoints) {
    const CheckpointId id = find_checkpoint(*disk, name, Search::exact_anywhere);
    if (read_marks(*disk, id).pinned)
      fail(ErrorCode::invalid_argument, id.name(), " is pinned, so nothing was removed. Unpin it first");
    ids.insert(id);
  }
  // They must leave the remote too, or a restore would fetch them again.
  const bool mirrored = disk->exists(paths::kCatalog);
  const bool is_of_node = holds_shares(*disk);
  const auto note_dropped = [&] {
    for (const CheckpointId& id : ids)
      set_note(*disk, id.name(), is_of_node ? kSharesDroppedNote : kDroppedNote, true);
  };
  bool notes_need_room = false;
  try {
    if (mirrored || is_of_node) note_dropped();
  } catch (const SystemError& error) {
    if (!is_out_of_space(error)) throw;
    notes_need_room = true;
  }
  remove_and_report(access, {ids.begin(), ids.end()}, arguments);
  for (const std::string& name : folders_of_node(*disk)) {
    if (name.empty() || arguments.dry_run) continue;
    Archive copies(folder_of(disk, name), true);
    auto held = copies.lock(60);
    Pacer unhurried;
    held.remove({ids.begin(), ids.end()});
    held.sweep(unhurried);
  }
  if (is_of_node && !arguments.json)
    print_line("that was this node's parts and copies. Do the same on the job's other nodes");
  if (notes_need_room) note_dropped();
  if (mirrored && !is_of_node && !arguments.json)
    print_line("the remote follows at the next `ckpt push`, or when a job opens the run");
  return 0;
}

}  // namespace ckptd::cli
