#include "libclient/api/rollback.hpp"

#include "store/format/attempt.hpp"

namespace ckptd {
namespace {

// A loop whose step goes on forwards never meets its trouble at the same step again.
constexpr std::size_t kMostFruitlessRollbacks = 32;

// Each of these is the state from which the attempt of the one before it went on.
std::vector<CheckpointId> ancestors(Disk& disk, std::vector<CheckpointId> known) {
  while (!known.empty()) {
    const auto attempt = Attempt::read(disk, known.back().attempt);
    if (!attempt || !attempt->parent || attempt->parent->attempt >= known.back().attempt) break;
    known.push_back(*attempt->parent);
  }
  return known;
}

}  // namespace

void narrow_to_rollback(RestoreContext& context, const Timeline& timeline, const TroubleLog& log) {
  std::vector<CheckpointId> line;
  for (const auto& id : {timeline.last_saved(), timeline.parent()}) {
    if (id) line.push_back(*id);
  }
  if (const auto newest = line.empty() ? find_newest(context) : std::nullopt) line.push_back(*newest);
  context.group.together([&] {
    if (context.group.rank() == 0) line = ancestors(context.disk, line);
  });
  line = context.group.share(line);
  Lineage lineage;
  for (const CheckpointId& id : line) lineage.add(id);

  const auto trouble = log.last_before(line.empty() ? CheckpointId{} : line.front(), lineage);
  if (!trouble) {
    fail(ErrorCode::not_found, "there is nothing to roll back: the loss, the gradients and the replicas of ",
         in_quotes(context.disk.root()),
         " have shown no trouble lately. Pass `loss` to `save` among the metrics, or name a step to "
         "`restore`");
  }
  if (log.fruitless_rollbacks(*trouble) >= kMostFruitlessRollbacks) {
    fail(ErrorCode::not_found, "cannot roll back: ", detail_of(trouble->cause), " at step ", trouble->step,
         ", and the last ", kMostFruitlessRollbacks,
         " rollbacks have not helped. Nothing was changed. If the loss has reached a new level, as after a "
         "change of data, restart the job, which then takes it for normal");
  }
  const std::int64_t highest = log.highest_target(*trouble, lineage);
  context.admits = [lineage, highest, &troubles = log.troubles()](const CheckpointId& id) {
    return id.step <= highest && lineage.holds(id) && troubles.standing_of(id) == Standing::sound;
  };
  context.none_admitted =
      cat("cannot roll back: ", detail_of(trouble->cause), " at step ", trouble->step, ", ",
          highest < trouble->step - 2 ? cat("going back to step ", highest + 1, " has not helped, ") : "",
          "and ", in_quotes(context.disk.root()), " has no healthy state from before step ",
          std::max<std::int64_t>(highest + 1, 0),
          ". Nothing was changed. Keep more checkpoints, or find what causes it");
}

}  // namespace ckptd
