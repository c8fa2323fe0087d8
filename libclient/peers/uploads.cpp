#include "libclient/peers/uploads.hpp"

#include <algorithm>

#include "libclient/peers/remote_shares.hpp"
#include "store/format/files.hpp"
#include "store/history/retention.hpp"

namespace ckptd {
namespace {

constexpr double kLongestBackOff_s = 60;

bool is_on_remote(const KnownStep& step) {
  return step.ranks_where([](const KnownShare& share) { return share.on_remote.has_value(); })
      .covers(step.job_size);
}

std::map<CheckpointId, Entry> kept_of(std::map<CheckpointId, Entry> entries, const Retention& retention) {
  for (const CheckpointId& id : plan_removals(entries, retention)) entries.erase(id);
  return entries;
}

}  // namespace

void Uploads::Poll::add(const Poll& other) {
  is_busy = is_busy || other.is_busy;
  if (!failure) failure = other.failure;
}

std::vector<CheckpointId> Uploads::backlog(const Inventory& history) const {
  const auto kept = kept_of(history.entries([this](const KnownStep& step) {
    return step.is_checkpoint() && !damaged_.contains(step.id);
  }),
                            retention_);
  std::vector<CheckpointId> ids;
  for (auto step = history.steps.rbegin(); step != history.steps.rend(); ++step) {
    if (kept.contains(step->id) && step->is_checkpoint() && !is_on_remote(*step)) ids.push_back(step->id);
  }
  return ids;
}

void Uploads::advance(const Poll& all, Inventory& history, bool is_awaited) {
  if (is_awaited_.exchange(is_awaited) != is_awaited) context_.threads.wake();
  if (all.is_busy) return;
  if (stage_ != Stage::idle) on_ended(all.failure, history);
  if (must_prune_) return start_pruning(history);
  if (const auto ids = backlog(history); !ids.empty()) start_upload(*history.find_whole(ids.front()));
}

void Uploads::on_ended(const std::optional<protocol::Failure>& failure, Inventory& history) {
  const Stage ended = std::exchange(stage_, Stage::idle);
  if (ended == Stage::pruning) {
    // That only leaves too much behind, which the next pruning takes.
    if (failure && context_.rank() == 0)
      context_.warn(cat("retention on the remote stopped: ", failure->message));
    return;
  }
  failure_ = failure;
  if (failure) {
    ++failures_;
    const bool is_lasting = failure->code == ErrorCode::corrupt || failure->code == ErrorCode::not_found;
    if (is_lasting) damaged_.insert(id_);
    if (failures_in_a_row_++ == 0 && context_.rank() == 0)
      context_.warn(
          cat("step ", id_.step, " is not on the remote", is_lasting ? "" : " yet", ": ", failure->message));
    return;
  }
  failures_in_a_row_ = 0;
  must_prune_ = true;
  for (KnownStep& step : history.steps) {
    if (step.id != id_ || !step.is_checkpoint()) continue;
    for (KnownShare& share : step.shares) {
      if (!share.on_remote && !share.nodes.empty()) share.on_remote = paths::copies_of(share.ranks.first());
    }
  }
}

void Uploads::start_upload(const KnownStep& step) {
  id_ = step.id;
  const Topology& topology = context_.topology;
  std::vector<KnownShare> own;
  for (const KnownShare& share : step.shares) {
    if (share.on_remote || share.nodes.empty() || !topology.leads_node()) continue;
    // Its owner, if the job is laid out as it was.
    const std::uint32_t owner = topology.node_of(share.ranks.first() % context_.messenger.size());
    if ((std::ranges::binary_search(share.nodes, owner) ? owner : share.nodes[0]) == topology.own_node())
      own.push_back(share);
  }
  const double pause_s =
      failures_in_a_row_ == 0 ? 0 : std::min(kLongestBackOff_s, std::ldexp(0.5, failures_in_a_row_));
  start(Stage::uploading, [this, step, own, pause_s] {
    task_.wait([this] { return is_awaited_.load(); }, pause_s, kLongestBackOff_s);
    // Its daemon claims the remote for this attempt, or says that another job has it.
    if (context_.rank() == 0) context_.session.request(protocol::Upload{}, "the remote");
    for (const KnownShare& share : own) upload_share(context_, task_, step, share);
  });
}

// A checkpoint goes only if retention takes it both among the remote's and among all. So none is replaced by
// one that is yet to arrive, or removed only to be uploaded again.
void Uploads::start_pruning(Inventory& history) {
  must_prune_ = false;
  auto entries = kept_of(history.entries(is_on_remote), retention_);
  const CheckpointId newest = entries.empty() ? CheckpointId{} : entries.rbegin()->first;
  entries.merge(kept_of(history.entries(&KnownStep::is_checkpoint), retention_));
  std::map<CheckpointId, Marks> kept;
  for (const auto& [id, entry] : entries) kept.emplace(id, entry.marks);
  for (KnownStep& step : history.steps) {
    if (step.id > newest || kept.contains(step.id)) continue;
    for (KnownShare& share : step.shares) share.on_remote.reset();
  }
  std::erase_if(history.steps, [](const KnownStep& step) { return step.stored().empty(); });
  start(Stage::pruning, [this, kept, newest] {
    if (context_.rank() == 0) prune_remote(context_, kept, newest);
  });
}

void Uploads::start(Stage stage, std::function<void()> work) {
  stage_ = stage;
  if (context_.topology.leads_node()) task_.start(std::move(work));
}

}  // namespace ckptd
