#include <algorithm>

#include "cli/cli.hpp"
#include "common/system.hpp"
#include "libclient/restore.hpp"
#include "store/attempt.hpp"
#include "store/files.hpp"
#include "store/run_file.hpp"

namespace ckptd::cli {

std::shared_ptr<Disk> open_run(const std::string& directory) {
  auto disk = open_disk(absolute_path(directory));
  if (!disk->exists(paths::kRun) && list_checkpoints(*disk).empty()) {
    fail(ErrorCode::not_found, in_quotes(directory),
         " is not a run. `ckpt runs DIRECTORY` lists the runs below a directory");
  }
  return disk;
}

CheckpointId find_checkpoint(Disk& disk, const std::string& name, bool exact) {
  std::vector<CheckpointId> found;
  if (name == "best") {
    found = ranked(History::read(disk).entries, RunFile::read(disk).value_or(RunFile{}).retention.ranking);
    found.resize(std::min<std::size_t>(found.size(), 1));
  } else if (name == "latest" || name == "healthy") {
    const auto record =
        newest_record(disk, [&name](const Record& r) { return r.healthy || name == "latest"; });
    if (record) found.push_back(record->id);
  } else {
    const auto named = CheckpointId::parse(std::filesystem::path(absolute_path(name)).filename().string());
    const auto step = CheckpointId::parse("0-" + name);
    found = list_checkpoints(disk);
    std::erase_if(found, [&](const CheckpointId& id) {
      if (named ? id != *named : !step || id.step != step->step) return true;
      return !disk.exists(paths::record(id)) && !disk.exists(paths::witness(id));
    });
  }
  if (found.empty())
    fail(ErrorCode::not_found, "the run has no checkpoint ", in_quotes(name),
         ". `ckpt ls` shows what it has");
  if (exact && found.size() > 1) {
    std::vector<std::string> names;
    names.reserve(found.size());
    for (const CheckpointId& id : found) names.push_back(id.name());
    fail(ErrorCode::invalid_argument, "several checkpoints have step ", name,
         ". Name one: ", join(names, ", "));
  }
  return found.back();
}

Record record_of(Disk& disk, const CheckpointId& id) {
  auto record = read_record(disk, id);
  if (!record) fail(ErrorCode::not_found, "checkpoint ", id.name(), " has been removed");
  return std::move(*record);
}

Archive::Access lock_for_deleting(Archive& archive, Disk& disk) {
  const auto refuse_if_live = [&disk] {
    const auto live = live_attempt(disk, wall_seconds());
    if (!live) return;
    fail(ErrorCode::busy, "the run is held by ", live->trainer.describe(),
         " or its daemon, which alone may delete from it. Try again when that has ended");
  };
  refuse_if_live();
  auto access = archive.lock(60);
  refuse_if_live();
  return access;
}

void remove_and_report(Archive::Access& access, const std::vector<CheckpointId>& ids,
                       const Arguments& arguments) {
  const std::uint64_t before = pack_bytes(access.history().entries);
  auto kept = access.history().entries;
  const auto removed = arguments.dry_run ? ids : access.remove(ids);
  Pacer unhurried;
  if (!arguments.dry_run) access.sweep(unhurried);
  List names;
  for (const CheckpointId& id : removed) {
    kept.erase(id);
    names.emplace_back(id.name());
    if (!arguments.json) print_line(cat(arguments.dry_run ? "would remove " : "removed ", id.name()));
  }
  const std::uint64_t freed = before - pack_bytes(kept);
  if (arguments.json)
    return print_json(
        Dict{{"removed", std::move(names)}, {"freed_bytes", freed}, {"dry_run", arguments.dry_run}});
  print_line(cat(arguments.dry_run ? "would free " : "freed ", format_bytes(freed), ", leaving ", kept.size(),
                 " checkpoints"));
}

}  // namespace ckptd::cli
