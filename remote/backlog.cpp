#include "remote/backlog.hpp"

#include "store/history/retention.hpp"

#include <algorithm>

namespace ckptd::remote {

Backlog Backlog::of(std::map<CheckpointId, Entry> local, const Catalog& catalog,
                    const std::set<CheckpointId>& corrupt) {
  // The catalog has the marks of both sides.
  std::erase_if(local, [&](const auto& item) {
    return corrupt.contains(item.first) || catalog.whole.contains(item.first);
  });
  auto all = with_remote(std::move(local), catalog);
  for (const CheckpointId& id : plan_removals(all, catalog.retention)) all.erase(id);

  Backlog backlog;
  if (!catalog.whole.empty()) backlog.newest_there = catalog.whole.rbegin()->first;
  std::set<std::string_view> packs;
  for (const auto& [id, entry] : catalog.whole) {
    for (const auto& [name, size] : entry.record.packs) packs.insert(name);
  }
  for (const auto& [id, entry] : all) {
    backlog.kept.insert(id);
    if (catalog.whole.contains(id)) continue;
    if (backlog.waiting.empty()) backlog.oldest_time = entry.record.time;
    backlog.waiting.insert(id);
    for (const auto& [name, size] : entry.record.packs) backlog.bytes += packs.insert(name).second ? size : 0;
  }
  return backlog;
}

std::vector<CheckpointId> Backlog::defer_removals(std::vector<CheckpointId>& removals, std::uint64_t most,
                                                  const std::optional<CheckpointId>& under_way) const {
  // The upload under way may finish even if it is superseded, or a slow remote might never get a checkpoint.
  std::set<CheckpointId> deferred;
  if (under_way && std::ranges::count(removals, *under_way) > 0) deferred.insert(*under_way);
  std::vector<CheckpointId> lost;
  for (auto id = removals.rbegin(); id != removals.rend(); ++id) {
    if (!waiting.contains(*id) || deferred.contains(*id)) continue;
    if (deferred.size() < most) {
      deferred.insert(*id);
    } else {
      lost.push_back(*id);
    }
  }
  std::erase_if(removals, [&deferred](const CheckpointId& id) { return deferred.contains(id); });
  return lost;
}

}  // namespace ckptd::remote
