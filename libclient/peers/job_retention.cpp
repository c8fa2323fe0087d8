#include "libclient/peers/job_retention.hpp"

#include <algorithm>

#include "store/disk/view.hpp"
#include "store/format/files.hpp"
#include "store/format/shares.hpp"
#include "store/history/archive.hpp"

namespace ckptd {
namespace {

bool is_on_nodes(const KnownStep& step, std::size_t copies) {
  return step
      .ranks_where(
          [copies](const KnownShare& share) { return share.nodes.size() > share.damaged_on.size() + copies; })
      .covers(step.job_size);
}

bool has_local_share(const KnownStep& step) {
  return std::ranges::any_of(step.shares, [](const KnownShare& share) { return !share.nodes.empty(); });
}

}  // namespace

void apply_retention(Inventory& history, const RetentionRound& round) {
  const auto entries_where = [&](const std::function<bool(const KnownStep&)>& test) {
    return history.entries([&](const KnownStep& step) { return step.id <= round.agreed && test(step); });
  };
  std::set<CheckpointId> kept;
  // A step that lacks parts, or is damaged, never counts in place of a whole one. It goes when it is old
  // enough, since the node that has the rest may come back.
  for (auto entries : {entries_where([](const KnownStep& step) { return is_on_nodes(step, 0); }),
                       entries_where(has_local_share)}) {
    for (const CheckpointId& id : plan_removals(entries, round.retention)) entries.erase(id);
    for (const auto& [id, entry] : entries) {
      if (!round.unwanted.contains(id) || entry.marks.pinned) kept.insert(id);
    }
  }
  std::set<CheckpointId> spared = round.spared;
  spared.insert(round.agreed);
  // Only a step with all its copies survives the loss of a node.
  const auto copied =
      entries_where([&round](const KnownStep& step) { return is_on_nodes(step, round.copies); });
  if (!copied.empty()) spared.insert(copied.rbegin()->first);
  std::erase_if(round.unwanted,
                [&](const CheckpointId& id) { return id <= round.agreed && !spared.contains(id); });
  for (KnownStep& step : history.steps) {
    if (step.id > round.agreed || kept.contains(step.id) || spared.contains(step.id)) continue;
    for (KnownShare& share : step.shares) share.nodes.clear();
  }
  std::erase_if(history.steps, [](const KnownStep& step) { return step.stored().empty(); });
}

void tidy_folders(const PeerContext& context, const Inventory& history, const RetentionRound& round,
                  const std::map<std::string, Session*>& sessions) {
  std::set<CheckpointId> kept = round.spared;
  for (const KnownStep& step : history.steps) {
    if (has_local_share(step)) kept.insert(step.id);
  }
  // A record that cannot be read may be of a checkpoint that is to stay.
  for (const auto& [id, text] : history.faults) kept.insert(id);
  for (const std::string& name : folders_of_node(*context.disk)) {
    const auto folder = folder_of(context.disk, name);
    std::vector<CheckpointId> removals;
    for (const CheckpointId& id : list_checkpoints(*folder)) {
      const Marks marks = history.marks_of(id);
      if (id < round.agreed && !kept.contains(id)) {
        removals.push_back(id);
        continue;
      }
      for (const auto& [mark, is_on] :
           {std::pair(kPinMark, marks.pinned), std::pair(kRegularMark, marks.regular),
            std::pair(kProtectMark, marks.protect)}) {
        if (is_on && !folder->exists(paths::mark(id, mark))) set_mark(*folder, id, mark, true);
      }
    }
    if (removals.empty()) continue;
    if (const auto session = sessions.find(name); session != sessions.end()) {
      session->second->request(protocol::Remove{removals}, "the daemon to remove checkpoints");
      continue;
    }
    Archive archive(folder, true);
    auto access = archive.lock(0);
    std::erase_if(removals,
                  [&access](const CheckpointId& id) { return !access.history().entries.contains(id); });
    access.remove(removals);
    Pacer unhurried;
    access.sweep(unhurried);
  }
}

}  // namespace ckptd
