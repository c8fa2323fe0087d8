#include "store/history/retention.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <utility>

namespace ckptd {
namespace {

double rankable_metric(const Record& record, const std::string& name) {
  const auto value = metric_mean(record.metrics, name);
  return record.healthy && value && std::isfinite(*value) ? *value : std::nan("");
}

}  // namespace

std::vector<Ledger::Line>::iterator Ledger::find(const CheckpointId& id) {
  return std::partition_point(lines_.begin(), lines_.end(), [&id](const Line& line) { return line.id < id; });
}

void Ledger::add(const Entry& entry) {
  const Record& record = entry.record;
  erase(record.id);
  lines_.insert(find(record.id), {record.id, &record, rankable_metric(record, metric_), entry.temporary(),
                                  entry.protect(), record.healthy, entry.standing});
  for (const auto& [name, size] : record.packs) pack_bytes_ += pack_users_[name]++ == 0 ? size : 0;
}

void Ledger::erase(const CheckpointId& id) {
  const auto line = find(id);
  if (line == lines_.end() || line->id != id) return;
  for (const auto& [name, size] : line->record->packs) {
    if (--pack_users_[name] > 0) continue;
    pack_users_.erase(name);
    pack_bytes_ -= size;
  }
  lines_.erase(line);
}

void Ledger::set_standings(const Troubles& troubles) {
  for (Line& line : lines_) line.standing = troubles.standing_of(line.id);
}

void Ledger::claim_by_age(const Retention& retention) {
  std::uint64_t regular = 0;
  std::uint64_t protected_ones = 0;
  bool seen_healthy = false;
  bool seen_sound = false;
  for (auto line = lines_.rbegin(); line != lines_.rend(); ++line) {
    Claim claim = Claim::none;
    if (!line->temporary && regular++ < retention.keep_last) claim = Claim::recent;
    if (!line->temporary && retention.keep_every > 0 &&
        static_cast<std::uint64_t>(line->id.step) % retention.keep_every == 0) {
      claim = Claim::chosen;
    }
    if (line->protect && line->healthy && line->standing != Standing::abandoned &&
        protected_ones++ < retention.keep_protected)
      claim = Claim::chosen;
    if (line == lines_.rbegin() || (line->healthy && !seen_healthy)) claim = Claim::absolute;
    seen_healthy = seen_healthy || line->healthy;
    if (line->healthy && line->standing == Standing::sound && !std::exchange(seen_sound, true))
      claim = Claim::absolute;
    line->claim = std::max(line->claim, claim);
  }
}

// In the order of `ranked`: the newer wins a tie.
void Ledger::claim_best(const Retention& retention) {
  if (std::exchange(metric_, retention.ranking.metric) != retention.ranking.metric) {
    for (Line& line : lines_) line.metric = rankable_metric(*line.record, metric_);
  }
  // Blame is only a suspicion, so it adds to what is kept and takes nothing away.
  for (const Standing last_from : {retention.ranking.last_from(), Standing::abandoned}) {
    std::vector<std::tuple<bool, double, Line*>> scored;
    for (Line& line : lines_) {
      if (!std::isnan(line.metric))
        scored.emplace_back(line.standing < last_from,
                            retention.ranking.maximize ? line.metric : -line.metric, &line);
    }
    const auto end = scored.begin() +
                     static_cast<std::ptrdiff_t>(std::min<std::uint64_t>(scored.size(), retention.keep_best));
    std::nth_element(scored.begin(), end, scored.end(), std::greater());
    for (const auto& [is_eligible, score, line] : std::span(scored.begin(), end))
      line->claim = std::max(line->claim, Claim::chosen);
  }
}

void Ledger::apply_quota(std::uint64_t max_bytes) {
  std::unordered_map<std::string_view, std::size_t> leavers;
  std::uint64_t total = pack_bytes_;
  for (const Claim weakest : {Claim::none, Claim::recent, Claim::chosen}) {
    for (auto line = lines_.begin(); line != lines_.end() && total > max_bytes; ++line) {
      if (line->claim != weakest) continue;
      line->claim = Claim::none;
      for (const auto& [name, size] : line->record->packs)
        total -= ++leavers[name] == pack_users_.at(name) ? size : 0;
    }
  }
}

std::vector<CheckpointId> Ledger::plan(const Retention& retention,
                                       const std::map<CheckpointId, Marks>& marks) {
  for (Line& line : lines_) line.claim = Claim::none;
  for (const auto& [id, marked] : marks) {
    const auto line = find(id);
    if (line == lines_.end() || line->id != id) continue;
    line->temporary = line->temporary && !marked.regular;
    line->protect = line->protect || marked.protect;
    if (marked.pinned) line->claim = Claim::absolute;
  }
  claim_by_age(retention);
  if (retention.keep_best > 0) claim_best(retention);
  if (retention.max_bytes > 0) apply_quota(retention.max_bytes);
  std::vector<CheckpointId> removals;
  for (const Line& line : lines_) {
    if (line.claim == Claim::none) removals.push_back(line.id);
  }
  return removals;
}

std::vector<CheckpointId> plan_removals(const std::map<CheckpointId, Entry>& entries,
                                        const Retention& retention) {
  Ledger ledger;
  std::map<CheckpointId, Marks> marks;
  for (const auto& [id, entry] : entries) {
    ledger.add(entry);
    if (entry.marks.pinned) marks.emplace(id, entry.marks);
  }
  return ledger.plan(retention, marks);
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
