#include "daemon/core/upkeep/upload_backlog.hpp"

#include <utility>

#include "daemon/core/base/log.hpp"

namespace ckptd {
namespace {

remote::Backlog backlog_by_catalog(const RunTarget& target, std::map<CheckpointId, Entry> local,
                                   const std::set<CheckpointId>& corrupt) {
  Catalog catalog = Catalog::read(*target.disk).value_or(Catalog{});
  catalog.retention = target.config.remote_retention();
  auto marks = read_all_marks(*target.disk);
  for (auto& [id, entry] : local) entry.marks = marks[id];
  return remote::Backlog::of(std::move(local), catalog, corrupt);
}

}  // namespace

void UploadBacklog::set_plan(const remote::Backlog& backlog, const std::optional<CheckpointId>& under_way) {
  const Lock lock(mutex_);
  backlog_ = backlog;
  under_way_ = under_way;
}

void UploadBacklog::plan_from_catalog(const RunTarget& target, const std::set<CheckpointId>& corrupt) {
  set_plan(backlog_by_catalog(target, History::read(*target.disk).entries, corrupt), std::nullopt);
}

void UploadBacklog::set_corrupt(std::set<CheckpointId> ids) {
  const Lock lock(mutex_);
  corrupt_ = std::move(ids);
}

void UploadBacklog::defer_removals(const RunTarget& target, const History& history,
                                   std::vector<CheckpointId>& removals) {
  Lock lock(mutex_);
  const std::set<CheckpointId> corrupt = corrupt_;
  lock.unlock();
  remote::Backlog backlog = backlog_by_catalog(target, history.entries, corrupt);
  const std::size_t planned = removals.size();
  lock.lock();
  const auto dropped = backlog.defer_removals(removals, target.config.remote.max_backlog, under_way_);
  backlog_ = std::move(backlog);
  has_deferred_ = has_deferred_ || removals.size() < planned;
  dropped_ += dropped.size();
  lock.unlock();
  if (dropped.empty()) return;

  auto remaining = history.entries;
  for (const CheckpointId& id : dropped) {
    remaining.erase(id);
    log::warning(target.label, ": step ", id.step, " is removed before it reached the remote, since ",
                 target.config.remote.max_backlog,
                 " later ones wait too. Raise remote.max_backlog to keep more");
  }
  backlog = backlog_by_catalog(target, std::move(remaining), corrupt);
  lock.lock();
  backlog_ = std::move(backlog);
}

bool UploadBacklog::take_deferred() {
  const Lock lock(mutex_);
  return std::exchange(has_deferred_, false);
}

UploadBacklog::Summary UploadBacklog::summary() const {
  const Lock lock(mutex_);
  return {backlog_, dropped_};
}

}  // namespace ckptd
