// What the job's nodes hold apart from each rank's own ring: the rings of ranks that have moved or gone, the
// copies that nodes keep for each other and, where they have disks of their own, those disks and the remote.

#include <algorithm>

#include "libclient/peers/peers.hpp"
#include "libclient/restore/outline.hpp"
#include "libclient/restore/run_history.hpp"
#include "libclient/restore/snapshot_source.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

class PeerSource final : public SnapshotSource {
 public:
  explicit PeerSource(SourceQuery& query)
      : query_(query), context_(query.context), group_(context_.group), peers_(*context_.peers) {}

  void survey() override {
    inventory_ = peers_.survey();
    finder_.reset();
  }

  void list(Candidates& candidates) override {
    for (const KnownStep& step : inventory_.steps) {
      if (step.missing().empty()) candidates.ids.insert(step.id);
    }
    if (query_.wants_best) candidates.entries = inventory_.entries(&KnownStep::is_checkpoint);
  }

  void prepare(const CheckpointId& id, Parts parts) override {
    const KnownStep* step = inventory_.find_whole(id);
    query_.nonce = step != nullptr ? std::optional(step->nonce) : std::nullopt;
    has_opened_.reset();
    if (finder_ && finder_->step().id != id) finder_.reset();
    // On one node, what the last job captured is about to be on the disk, which has first call.
    is_prepared_ = step != nullptr &&
                   (is_supplying_ || peers_.own_disks() || peers_.topology().nodes() > 1 || step->has_copies);
    if (!is_prepared_) return;
    if (!finder_) finder_ = peers_.find_parts(*step);
    query_.is_served = true;
    if (parts == Parts::own) {
      if (step->job_size != group_.size()) return;
      RankSet wanted;
      if (is_supplying_ || !has_in_own_ring(*step)) wanted.add(group_.rank());
      return finder_->locate(std::move(wanted), true);
    }
    finder_->locate(RankSet::all(step->job_size), false);
    outline_ = Outline::share(group_, step->job_size, [this](std::uint32_t rank) {
      const auto part = finder_->open(rank);
      return part ? std::optional(part->contents().manifest()) : std::nullopt;
    });
    query_.is_served = outline_.is_found();
  }

  Lookup open(const CheckpointId& id, Parts parts) override {
    if (!is_prepared_) return Finding::absent;
    if (parts == Parts::own && finder_->step().job_size != group_.size()) return Finding::needs_all_parts;
    std::vector<Part> found = parts == Parts::own ? own_part() : all_parts();
    if (found.empty()) return Finding::absent;
    CheckpointInfo info = committed_info(id).value_or(
        info_of_snapshot(found[0].manifest.header, found[0].manifest.description));
    info.healthy =
        info.healthy && std::ranges::all_of(found, [](const Part& part) { return part.manifest.healthy; });
    if (query_.wants_healthy && !info.healthy) return Finding::unhealthy;
    has_opened_ = id;
    return OpenedSnapshot{Assembly(context_.disk, std::move(found), context_.viewer), std::move(info),
                          context_.viewer, Source::peer};
  }

  // A part that fails may have another copy. And a rank's own ring may have failed it.
  Finding supply(const CheckpointId& id, Finding finding,
                 const std::function<Finding()>& try_again) override {
    if (inventory_.find_whole(id) == nullptr) return finding;
    is_supplying_ = true;
    std::vector<std::string> faults;
    for (bool first = true; finding == Finding::absent || finding == Finding::damaged; first = false) {
      const bool may_help =
          group_.any(finder_ && finder_->has_new_exclusions()) || (first && finding == Finding::absent);
      if (!may_help) break;
      if (finding == Finding::damaged) faults.push_back(take_last_fault());
      finding = try_again();
    }
    is_supplying_ = false;
    if (finding == Finding::ready) {
      for (const std::string& fault : faults) context_.warn(fault + ". Another copy was taken");
      return finding;
    }
    if (finding != Finding::absent) return finding;
    if (const std::string fault = share_first_fault(); !fault.empty())
      faults.push_back(cat("the checkpoint of step ", id.step, " is damaged: ", fault));
    if (faults.empty()) {
      unreadable_.insert(id);
      return finding;
    }
    query_.faults.push_back(faults.front());
    return Finding::damaged;
  }

  Source origin(const CheckpointId& id, Source opened_from) override {
    if (opened_from != Source::peer || has_opened_ != id) return opened_from;
    return finder_->source().value_or(finder_->step().in_memory.empty() ? Source::disk : Source::memory);
  }

  void on_restored(const CheckpointId& id, bool named_no_step) override {
    if (finder_) {
      for (const std::string& fault : finder_->take_faults())
        context_.warn(fault + ". Another copy was taken");
    }
    // Until there is a newer one, what the job went on from must not be the first to go.
    if (named_no_step && peers_.topology().nodes() > 1 && group_.any(has_opened_ == id))
      peers_.on_restored(id);
    if (peers_.own_disks() && context_.has_remote && !query_.wants_some_keys &&
        peers_.topology().leads_node())
      failure_in([this] { remove_tree(context_.disk, paths::kIncoming); });
    if (!named_no_step) return;
    // The last step or two are what the loss of a node usually costs.
    const KnownStep* restored = inventory_.find_whole(id);
    const bool is_from_copies = restored != nullptr && restored->has_copies;
    const KnownStep* lost = newest_loss(
        [&](const KnownStep& step) { return step.id > id && (step.was_copied || !is_from_copies); });
    if (lost != nullptr) context_.warn(cat(explain(*lost), ". Using step ", id.step, " instead"));
    for (const auto& [damaged, text] : inventory_.faults) {
      if (damaged > id && (lost == nullptr || damaged > lost->id))
        context_.warn(cat("the checkpoint of step ", damaged.step, " is damaged: ", text, ". Using step ",
                          id.step, " instead"));
    }
  }

  void refuse_if_lost(const std::function<bool(const CheckpointId&)>& is_wanted) override {
    if ((query_.wants_best || query_.wants_healthy) && !is_empty()) return;
    // In a shared directory, a ring may still have a step that was removed from there.
    const bool has_others = !peers_.own_disks() && holds_checkpoints(context_.disk);
    const KnownStep* lost =
        has_others ? nullptr : newest_loss([&](const KnownStep& step) { return is_wanted(step.id); });
    if (lost != nullptr) {
      fail(ErrorCode::not_found, explain(*lost), is_empty() ? ", and no other step is whole" : "",
           ". Bring back the nodes that had them. To start over, open the run with `fresh`, and do not "
           "restore");
    }
    for (const auto& [id, text] : inventory_.faults) {
      if (is_wanted(id))
        fail(ErrorCode::corrupt, "no whole checkpoint is left in ", in_quotes(context_.disk.root()), ":\n  ",
             text);
    }
  }

  bool is_empty() override {
    return std::ranges::none_of(inventory_.steps, [this](const KnownStep& step) {
      return step.missing().empty() && !unreadable_.contains(step.id);
    });
  }

 private:
  [[nodiscard]] bool has_in_own_ring(const KnownStep& step) const {
    const auto view = find_step(*context_.session, step.id);
    const auto header =
        view && !view->state.streamed ? view->slot->header(view->state.sequence) : std::nullopt;
    return header && header->nonce == step.nonce && context_.session->is_own(*header);
  }

  std::vector<Part> own_part() {
    const std::uint32_t rank = group_.rank();
    std::vector<Part> parts;
    if (const auto part = finder_->open(rank)) {
      parts.push_back({.manifest = part->contents().manifest(),
                       .read = [this, rank](const ReadOptions& options) { finder_->read(rank, options); }});
    }
    return parts;
  }

  std::vector<Part> all_parts() {
    auto parts = outline_.take_parts(
        [this](std::uint32_t rank, const ReadOptions& options) { finder_->read(rank, options); });
    for (std::uint32_t rank = 0; rank < parts.size(); ++rank)
      parts[rank].distance = finder_->distance_of(rank);
    return parts;
  }

  [[nodiscard]] std::optional<CheckpointInfo> committed_info(const CheckpointId& id) const {
    Disk& disk = context_.disk;
    std::optional<Record> record;
    if (!peers_.own_disks()) failure_in([&] { record = read_record(disk, id); });
    if (record) return record->info(disk.root(), read_marks(disk, id));
    if (!finder_->step().is_checkpoint()) return std::nullopt;
    return finder_->step().whole_record().info(disk.root(), inventory_.marks_of(id));
  }

  std::string take_last_fault() {
    std::string fault = std::move(query_.faults.back());
    query_.faults.pop_back();
    return fault;
  }

  // Of a copy that some rank could not open.
  std::string share_first_fault() {
    const auto faults = finder_ ? finder_->take_faults() : std::vector<std::string>();
    const std::int64_t rank = group_.max({faults.empty() ? -1 : std::int64_t{group_.rank()}})[0];
    return rank < 0 ? "" : group_.share(faults.empty() ? "" : faults[0], static_cast<std::uint32_t>(rank));
  }

  const KnownStep* newest_loss(const std::function<bool(const KnownStep&)>& counts) const {
    for (auto step = inventory_.steps.rbegin(); step != inventory_.steps.rend(); ++step) {
      if ((!step->missing().empty() || unreadable_.contains(step->id)) && inventory_.is_loss(*step) &&
          counts(*step))
        return &*step;
    }
    return nullptr;
  }

  [[nodiscard]] std::string explain(const KnownStep& step) const {
    const RankSet missing = step.missing();
    return cat("step ", step.id.step, " is lost: no node of this job has the parts of ",
               missing.empty() ? "all its ranks" : missing.describe(), " (of ", step.job_size, ")");
  }

  SourceQuery& query_;
  const RestoreContext& context_;
  const Group& group_;
  Peers& peers_;
  Inventory inventory_;
  std::set<CheckpointId> unreadable_;  // listed as whole, but some part was gone
  // For the candidate in hand.
  std::unique_ptr<PartFinder> finder_;
  Outline outline_;
  bool is_prepared_ = false;
  bool is_supplying_ = false;
  std::optional<CheckpointId> has_opened_;
};

}  // namespace

std::unique_ptr<SnapshotSource> peer_source(SourceQuery& query) {
  const Peers* peers = query.context.peers;
  return peers != nullptr && peers->sees_all_nodes() ? std::make_unique<PeerSource>(query) : nullptr;
}

}  // namespace ckptd
