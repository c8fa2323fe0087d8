#include "cli/cli.hpp"

#include "store/disk/view.hpp"
#include "store/format/files.hpp"
#include "store/format/shares.hpp"

namespace ckptd::cli {
namespace {

int set_pins(const Arguments& arguments, bool pinned) {
  const auto disk = open_run(arguments.directory);
  // All are found first, so that a wrong name changes nothing.
  std::vector<CheckpointId> ids;
  ids.reserve(arguments.checkpoints.size());
  for (const std::string& name : arguments.checkpoints)
    ids.push_back(find_checkpoint(*disk, name, Search::exact_anywhere));
  List names;
  for (const CheckpointId& id : ids) {
    std::vector<std::string> folders = folders_of_node(*disk);
    std::erase_if(folders,
                  [&](const std::string& name) { return !folder_of(disk, name)->exists(paths::record(id)); });
    if (folders.empty()) folders = {""};
    for (const std::string& name : folders) set_pinned(*folder_of(disk, name), id, pinned);
    names.emplace_back(id.name());
    if (!arguments.json) print_line(cat(pinned ? "pinned " : "unpinned ", id.name()));
  }
  if (arguments.json) print_json(names);
  return 0;
}

}  // namespace

int pin(const Arguments& arguments) { return set_pins(arguments, true); }
int unpin(const Arguments& arguments) { return set_pins(arguments, false); }

}  // namespace ckptd::cli
