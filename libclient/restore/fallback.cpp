#include "libclient/restore/fallback.hpp"

#include <algorithm>
#include <unordered_set>

#include "common/state/tree_codec.hpp"

namespace ckptd {
namespace {

// Planning one tensor takes about as long as reading this much.
constexpr std::uint64_t kPlanningCostBytes = 8 * kKiB;
// Checkpoints share chunks, so one damaged chunk may rule out several. Those after the first are looked at
// for as long as that adds a thirty-second to the read, or a few milliseconds.
constexpr std::size_t kMostFallbacks = 8;
constexpr std::uint64_t kLeastBudgetBytes = 8 * kMiB;
constexpr std::uint64_t kBudgetDivisor = 32;

Assembly open_alike(const PlannedRestore& restore, const Record& record) {
  Disk& disk = restore.context.disk;
  const Viewer& viewer = restore.opened.viewer;
  if (restore.has_all_parts) return Assembly::open(disk, record, viewer);
  std::vector<Part> own;
  own.push_back({read_manifest(disk, record, viewer.rank)});
  return {disk, std::move(own), viewer};
}

// Whether that checkpoint would be accepted, and overwrite all that the plan writes to. It throws what
// restoring it would.
bool can_replace(const PlannedRestore& restore, const Record& record) {
  if (!restore.has_all_parts && record.manifests.size() != restore.opened.viewer.world_size) return false;
  Assembly assembly = open_alike(restore, record);
  const bool among_ranks = restore.has_all_parts && restore.context.group.size() > 1;
  const auto plan = plan_restore(assembly, &restore.into, restore.options, among_ranks);
  if (restore.options.strict && (!plan->differences.empty() || plan->unclaimed != restore.plan.unclaimed))
    return false;
  if (restore.options.check) restore.options.check(plan->state);
  return overwrites_all(plan->fills, restore.plan.fills);
}

}  // namespace

bool overwrites_all(std::span<const Fill> fills, std::span<const Fill> earlier) {
  std::unordered_set<const Tensor*, SameView, SameView> targets;
  for (const Fill& fill : fills) targets.insert(&fill.target);
  return std::ranges::all_of(earlier,
                             [&targets](const Fill& fill) { return targets.contains(&fill.target); });
}

bool should_check_first(const PlannedRestore& restore, std::span<const CheckpointId> fallbacks) {
  if (fallbacks.empty() || restore.plan.fills.empty()) return false;
  // Only by calling it could one learn what the caller's own hook thinks of another tree.
  if (restore.options.check && restore.options.check.target<PureCheck>() == nullptr) return true;

  std::uint64_t read_bytes = 0;
  for (const Fill& fill : restore.plan.fills) read_bytes += fill.target.size_bytes();
  std::uint64_t look_bytes = 0;
  for (const Part& part : restore.opened.assembly.parts())
    look_bytes += part.manifest.description.arrays.size() * kPlanningCostBytes;
  if (read_bytes <= look_bytes) return true;

  // On another layout a look reads all manifests, which rank 0 does for all.
  if (restore.has_all_parts && restore.context.group.rank() != 0) return false;

  const auto* pick = std::get_if<Pick>(&restore.options.step);
  const bool wants_healthy = pick != nullptr && *pick == Pick::healthy;
  const std::uint64_t budget_bytes = std::max(read_bytes / kBudgetDivisor, kLeastBudgetBytes);
  std::uint64_t looks_left = std::clamp<std::uint64_t>(budget_bytes / look_bytes, 1, kMostFallbacks);
  for (const CheckpointId& id : fallbacks) {
    try {
      const auto record = read_record(restore.context.disk, id);
      if (!record || record->is_share() || (wants_healthy && !record->healthy)) continue;
      if (!can_replace(restore, *record)) return true;
    } catch (const CorruptCheckpoint&) {
      continue;  // the restore would pass over it too
    } catch (const std::exception&) {
      return true;
    }
    if (--looks_left == 0) break;
  }
  return false;
}

}  // namespace ckptd
