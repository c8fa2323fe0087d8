#include "store/retention.hpp"

#include <algorithm>
#include <unordered_map>

namespace ckptd {
namespace {

// Why a checkpoint stays. A quota takes from the weakest claim first, and never from the strongest.
enum class Claim : std::uint8_t { none, recent, chosen, absolute };

struct Judged {
  const Entry* entry;
  Claim claim;
};

// Newest first.
std::vector<Judged> judge(const std::map<CheckpointId, Entry>& entries, const Retention& retention) {
  std::set<CheckpointId> best;
  if (retention.keep_best > 0) {
    const auto order = ranked(entries, retention.ranking);
    best.insert(order.begin(), order.begin() + static_cast<std::ptrdiff_t>(std::min<std::uint64_t>(
                                                   order.size(), retention.keep_best)));
  }
  std::vector<Judged> judged;
  judged.reserve(entries.size());
  std::uint64_t regular = 0;
  std::uint64_t protected_ones = 0;
  bool seen_healthy = false;
  for (auto item = entries.rbegin(); item != entries.rend(); ++item) {
    const auto& [id, entry] = *item;
    const bool healthy = entry.record.healthy;
    Claim claim = Claim::none;
    if (!entry.temporary() && regular++ < retention.keep_last) claim = Claim::recent;
    if (!entry.temporary() && retention.keep_every > 0 &&
        static_cast<std::uint64_t>(id.step) % retention.keep_every == 0) {
      claim = Claim::chosen;
    }
    if (entry.protect() && healthy && protected_ones++ < retention.keep_protected) claim = Claim::chosen;
    if (best.contains(id)) claim = Claim::chosen;
    if (judged.empty() || (healthy && !seen_healthy) || entry.marks.pinned) claim = Claim::absolute;
    seen_healthy = seen_healthy || healthy;
    judged.push_back({&entry, claim});
  }
  return judged;
}

void apply_quota(std::vector<Judged>& judged, std::uint64_t max_bytes) {
  std::unordered_map<std::string_view, std::size_t> users;
  std::uint64_t total = 0;
  for (const auto& [entry, claim] : judged) {
    if (claim == Claim::none) continue;
    for (const auto& [name, size] : entry->record.packs) total += users[name]++ == 0 ? size : 0;
  }
  for (const Claim weakest : {Claim::recent, Claim::chosen}) {
    for (auto item = judged.rbegin(); item != judged.rend() && total > max_bytes; ++item) {
      if (item->claim != weakest) continue;
      item->claim = Claim::none;
      for (const auto& [name, size] : item->entry->record.packs) total -= --users[name] == 0 ? size : 0;
    }
  }
}

}  // namespace

std::vector<CheckpointId> plan_removals(const std::map<CheckpointId, Entry>& entries,
                                        const Retention& retention) {
  auto judged = judge(entries, retention);
  if (retention.max_bytes > 0) apply_quota(judged, retention.max_bytes);
  std::vector<CheckpointId> removals;
  for (auto item = judged.rbegin(); item != judged.rend(); ++item) {
    if (item->claim == Claim::none) removals.push_back(item->entry->record.id);
  }
  return removals;
}

std::uint64_t pack_bytes(const std::map<CheckpointId, Entry>& entries) {
  std::set<std::string_view> seen;
  std::uint64_t total = 0;
  for (const auto& [id, entry] : entries) {
    for (const auto& [name, size] : entry.record.packs) total += seen.insert(name).second ? size : 0;
  }
  return total;
}

}  // namespace ckptd
