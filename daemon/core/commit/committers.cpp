#include "daemon/core/commit/committers.hpp"

#include <algorithm>
#include <array>

#include "common/os/assert.hpp"

// Every way to commit, by the function that returns its CommitterKind. The first that applies is taken.
#define CKPTD_COMMITTER_KINDS(KIND) \
  KIND(lone_committer_kind)         \
  KIND(joint_committer_kind)

namespace ckptd {

#define CKPTD_DECLARE_KIND(function) CommitterKind function();
CKPTD_COMMITTER_KINDS(CKPTD_DECLARE_KIND)

namespace {

const auto& committer_kinds() {
#define CKPTD_LIST_KIND(function) function(),
  static const std::array kinds{CKPTD_COMMITTER_KINDS(CKPTD_LIST_KIND)};
  return kinds;
}

std::size_t committer_index(const Config& config, std::uint32_t world_size) {
  const auto& kinds = committer_kinds();
  std::size_t index = 0;
  while (index < kinds.size() && !kinds[index].applies(config, world_size)) ++index;
  CKPTD_ASSERT(index < kinds.size());
  return index;
}

}  // namespace

Duties duties_of(const Config& config, const protocol::Open& request) {
  const protocol::Placement& place = request.place;
  if (place.role == protocol::Role::copy) return {.writes = false};
  Duties duties = committer_kinds()[committer_index(config, request.world_size)].duties(request);
  const bool is_first_node =
      place.role == protocol::Role::own && (place.job_size == 0 || place.node_ranks[0] == 0);
  duties.runs_timer = duties.leads_job && is_first_node;
  duties.mirrors = duties.maintains_directory && is_first_node;
  duties.plans_retention = duties.maintains_directory && !place.own_disks;
  return duties;
}

Committers::Committers(const CommitterContext& context) : target_(context.target) {
  for (const CommitterKind& kind : committer_kinds()) all_.push_back(kind.make(context));
}

Committer& Committers::choose(const SnapshotHeader& header) const {
  return *all_[committer_index(target_.config, header.world_size)];
}

void Committers::forget(std::uint64_t sequence) {
  for (const auto& each : all_) each->forget(sequence);
}

void Committers::advance(bool exiting) {
  for (const auto& each : all_) each->advance(exiting);
}

bool Committers::is_working() const {
  return std::any_of(all_.begin(), all_.end(), [](const auto& each) { return each->is_working(); });
}

bool Committers::is_left_to_others(std::uint64_t sequence) const {
  return std::any_of(all_.begin(), all_.end(),
                     [sequence](const auto& each) { return each->is_left_to_others(sequence); });
}

bool Committers::is_stalled(std::uint64_t sequence) const {
  return std::any_of(all_.begin(), all_.end(),
                     [sequence](const auto& each) { return each->is_stalled(sequence); });
}

std::set<std::uint32_t> Committers::awaited_attempts() const {
  std::set<std::uint32_t> attempts;
  for (const auto& each : all_) attempts.merge(each->awaited_attempts());
  return attempts;
}

std::uint64_t Committers::others_progress() const {
  std::uint64_t total = 0;
  for (const auto& each : all_) total += each->others_progress();
  return total;
}

}  // namespace ckptd
