#include "remote/removal.hpp"

#include <algorithm>

#include "store/format/files.hpp"
#include "store/history/retention.hpp"

namespace ckptd::remote {
namespace {

// A whole checkpoint is removed only if retention would take it both among the remote's checkpoints and
// among those of both sides. So none is replaced by one that is yet to arrive, or removed only to be
// uploaded again.
std::set<CheckpointId> expired(const Survey& survey, const Backlog& backlog) {
  const Catalog& catalog = survey.catalog;
  std::set<CheckpointId> ids;
  for (const CheckpointId& id : plan_removals(catalog.whole, catalog.retention)) ids.insert(id);
  // A damaged checkpoint never counts in place of a whole one, and is removed when it is old enough.
  if (!survey.broken.empty()) {
    for (const CheckpointId& id : plan_removals(with_remote(survey.broken, catalog), catalog.retention)) {
      if (survey.broken.contains(id)) ids.insert(id);
    }
  }
  std::erase_if(ids, [&backlog](const CheckpointId& id) { return backlog.kept.contains(id); });
  return ids;
}

// Where it cannot write a file at once, rclone writes NAME.TOKEN.partial first.
std::string_view without_partial_suffix(std::string_view path) {
  constexpr std::string_view kSuffix = ".partial";
  return path.ends_with(kSuffix) ? path.substr(0, path.rfind('.', path.size() - kSuffix.size() - 1)) : path;
}

bool is_part_of_checkpoint(const std::string& path, const CheckpointFile& owned) {
  const auto& [id, name] = owned;
  const bool is_mark = name == kPinMark || name == kRegularMark || name == kProtectMark;
  return (is_mark && path == paths::mark(id, name.c_str())) || path == paths::record(id) ||
         path == paths::shared(id) || path == paths::commit_marker(id) ||
         (name.starts_with("rank-") && path == paths::manifest(id, static_cast<std::uint32_t>(std::strtoul(
                                                                       name.c_str() + 5, nullptr, 10))));
}

}  // namespace

Removal Removal::plan(Context& context, const Survey& survey, const Backlog& backlog, const Scope& scope) {
  Disk& disk = *context.disk;
  Removal removal{survey.dropped};
  if (const auto ids = scope.retention ? expired(survey, backlog) : std::set<CheckpointId>(); !ids.empty()) {
    const auto lock = context.lock(paths::kPinLock);
    for (const CheckpointId& id : ids) {
      if (read_marks(disk, id).pinned) continue;
      lock.confirm();
      set_note(disk, id.name(), kDroppedNote, true);
      removal.checkpoints.insert(id);
    }
  }

  std::set<CheckpointId> staying;
  std::set<std::string_view> needed;
  const auto keep = [&](const Record& record) {
    staying.insert(record.id);
    for (const auto& [name, size] : record.packs) needed.insert(name);
  };
  for (const auto* entries : {&survey.catalog.whole, &survey.broken}) {
    for (const auto& [id, entry] : *entries) {
      if (!removal.checkpoints.contains(id)) keep(entry.record);
    }
  }
  for (const CheckpointId& id : backlog.waiting) keep(survey.local.entries.at(id).record);
  // A checkpoint whose record is unreadable may need any pack that is not newer than itself.
  std::optional<CheckpointId> in_doubt;
  for (const auto& [id, fault] : survey.catalog.damaged) {
    if (survey.broken.contains(id)) continue;
    staying.insert(id);
    in_doubt = id;
  }

  const auto goes = [&](const std::string& listed) {
    const std::string path(without_partial_suffix(listed));
    const bool partial = path != listed;
    if (const std::string name = pack_at(path); !name.empty())
      return scope.sweep && (partial || (!needed.contains(name) && !(pack_owner(name) <= in_doubt)));
    const auto owned = checkpoint_file_at(path);
    if (!owned || !is_part_of_checkpoint(path, *owned)) return false;
    const CheckpointId& id = owned->id;
    if (partial) return scope.sweep;
    if (path == paths::record(id)) return false;
    if (!staying.contains(id)) return scope.sweep || removal.checkpoints.contains(id);
    return path == paths::mark(id, kPinMark) && !read_marks(disk, id).pinned;
  };
  for (const auto& [path, size] : survey.files) {
    if (goes(path)) removal.files.push_back(path);
  }
  return removal;
}

void Removal::carry_out(Context& context) const {
  Paths records;
  for (const CheckpointId& id : checkpoints) records.push_back(paths::record(id));
  context.rclone.remove(records);
  context.rclone.remove(files);
}

void remove_empty_directories(Context& context, const Survey& survey) {
  for (auto file = survey.files.begin(); file != survey.files.end(); ++file) {
    const auto owned = checkpoint_file_at(file->first);
    const auto next = std::next(file);
    if (owned && owned->name.empty() && (next == survey.files.end() || !next->first.starts_with(file->first)))
      return context.rclone.remove_empty_directories(paths::kCheckpoints);
  }
}

}  // namespace ckptd::remote
