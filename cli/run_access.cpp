#include <algorithm>

#include "cli/cli.hpp"
#include "common/os/system.hpp"
#include "libclient/session/opening.hpp"
#include "store/format/attempt.hpp"
#include "store/format/catalog.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"
#include "store/format/run_path.hpp"
#include "store/format/shares.hpp"

namespace ckptd::cli {
namespace {

std::set<CheckpointId> matching(Disk& disk, Catalog remote, const std::string& name) {
  // A node may have a checkpoint only as a copy of another's parts.
  if (disk.exists(paths::kCopies)) remote.whole.merge(read_history_of_node(disk).entries);
  std::set<CheckpointId> found;
  if (name == "best") {
    const auto ids = ranked(with_remote(History::read(disk).entries, remote),
                            RunFile::read(disk).value_or(RunFile{}).retention.ranking);
    if (!ids.empty()) found.insert(ids.front());
  } else if (name == "latest" || name == "healthy") {
    const Troubles troubles = read_troubles(disk);
    const Standing demoted = name == "latest" ? Standing::abandoned : Standing::troubled;
    const auto fits = [&name](const Record& record) { return record.healthy || name == "latest"; };
    std::set<CheckpointId> ids;
    if (const auto record = newest_record_above(disk, demoted, fits)) ids.insert(record->id);
    for (const auto& [id, entry] : remote.whole) {
      if (fits(entry.record)) ids.insert(id);
    }
    std::vector<CheckpointId> order(ids.rbegin(), ids.rend());
    troubles.demote(order, demoted);
    if (!order.empty()) found.insert(order.front());
  } else {
    for (const CheckpointId& id : list_checkpoints(disk)) found.insert(id);
    for (const auto& [id, entry] : remote.whole) found.insert(id);
    for (const auto& [id, fault] : remote.damaged) found.insert(id);
    const auto named = CheckpointId::parse(std::filesystem::path(absolute_path(name)).filename().string());
    const auto step = CheckpointId::parse("0-" + name);
    std::erase_if(found, [&](const CheckpointId& id) {
      if (named ? id != *named : !step || id.step != step->step) return true;
      return !remote.holds(id) && !disk.exists(paths::record(id)) && !disk.exists(paths::commit_marker(id));
    });
  }
  return found;
}

}  // namespace

std::shared_ptr<Disk> open_run(const std::string& directory) {
  auto disk = open_disk(absolute_path(directory));
  if (!disk->exists(paths::kRun) && list_checkpoints(*disk).empty()) {
    fail(ErrorCode::not_found, in_quotes(directory), " is not a run. ",
         disk->exists(kAdapterRun) ? "Name the one in it, " + disk->label(kAdapterRun)
                                   : "`ckpt runs DIRECTORY` lists the runs below a directory");
  }
  return disk;
}

CheckpointId find_checkpoint(Disk& disk, const std::string& name, Search search) {
  const auto catalog = Catalog::read(disk);
  const Catalog none;
  auto found = matching(disk, catalog && search != Search::newest_here ? *catalog : none, name);
  if (found.empty()) {
    const bool is_remote = catalog && !matching(disk, *catalog, name).empty();
    fail(ErrorCode::not_found, "the run has no checkpoint ", in_quotes(name),
         is_remote ? " here, but its remote does. `ckpt pull --step` fetches it"
                   : ". `ckpt ls` shows what it has");
  }
  if (search == Search::exact_anywhere && found.size() > 1) {
    std::vector<std::string> names;
    names.reserve(found.size());
    for (const CheckpointId& id : found) names.push_back(id.name());
    fail(ErrorCode::invalid_argument, "several checkpoints have step ", name,
         ". Name one: ", join(names, ", "));
  }
  return *found.rbegin();
}

Record record_of(Disk& disk, const CheckpointId& id) {
  const auto parts = StoredParts::find(disk, id);
  if (!parts) fail(ErrorCode::not_found, "checkpoint ", id.name(), " has been removed");
  return parts->record();
}

void refuse_directory_of_node(Disk& disk, std::string_view instead) {
  if (!holds_shares(disk)) return;
  fail(ErrorCode::invalid_argument, in_quotes(disk.root()),
       " is one node's directory of a job with storage.shared = false. ", instead);
}

void refuse_live_run(Disk& disk) {
  const auto live = live_attempt(disk, wall_seconds());
  if (!live) return;
  fail(ErrorCode::busy, "the run is held by ", live->trainer.describe(),
       " or its daemon, which alone may change it. Try again when that has ended");
}

Archive::Access lock_for_deleting(Archive& archive, Disk& disk) {
  refuse_live_run(disk);
  auto access = archive.lock(60);
  refuse_live_run(disk);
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
