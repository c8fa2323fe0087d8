// The checkpoints in the run's directory.

#include <algorithm>
#include "common/os/system.hpp"
#include "libclient/peers/peers.hpp"
#include "libclient/restore/outline.hpp"
#include "libclient/restore/snapshot_source.hpp"
#include "store/chunks/chunk_reader.hpp"
#include "store/disk/view.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

class DiskSource final : public SnapshotSource {
 public:
  explicit DiskSource(SourceQuery& query) : query_(query), context_(query.context), disk_(context_.disk) {}

  void list(Candidates& candidates) override {
    listed_ = list_checkpoints_of_node(disk_);
    candidates.ids.insert(listed_.begin(), listed_.end());
    if (!query_.wants_best) return;
    History history = read_history_of_node(disk_);
    candidates.entries.merge(history.entries);
    candidates.damaged.merge(history.damaged);
  }

  bool has_changed_since_listed() override { return listed_ != list_checkpoints_of_node(disk_); }

  void prepare(const CheckpointId& id, Parts parts) override {
    outline_.reset();
    if (parts != Parts::all || context_.group.size() == 1 || query_.is_served) return;
    std::uint32_t world_size = 0;
    context_.group.together([&] {
      if (context_.group.rank() != 0) return;
      failure_in([&] { find(id, parts); });  // `open` meets it again
      if (stored_ && stored_->record().id == id && stored_->is_complete())
        world_size = stored_->record().size_of_job();
    });
    outline_ = Outline::share(context_.group, context_.group.share(world_size),
                              [this](std::uint32_t rank) { return stored_->read(rank); });
  }

  Lookup open(const CheckpointId& id, Parts parts) override {
    find(id, parts);
    if (!stored_) return Finding::absent;
    const Record& record = stored_->record();
    if (query_.wants_healthy && !stored_->is_healthy()) return Finding::unhealthy;
    const Viewer viewer = viewer_of(record);
    const bool needs_all =
        parts == Parts::all || viewer.world_size != record.size_of_job() || query_.wants_whole_tensors;
    if (needs_all ? !stored_->is_complete() : !stored_->ranks().contains(viewer.rank)) {
      gaps_[id] = stored_->explain_gap(disk_);
      return Finding::absent;
    }
    if (needs_all && parts == Parts::own) return Finding::needs_all_parts;
    if (parts == Parts::all && context_.group.size() > 1 && !(outline_ && outline_->is_found()))
      return Finding::absent;
    CheckpointInfo info = record.info(disk_.root(), read_marks(disk_, id));
    info.healthy = stored_->is_healthy();
    const RankSet ranks = needs_all ? stored_->ranks() : RankSet({&viewer.rank, 1});
    return OpenedSnapshot{outline_ ? by_outline(viewer) : Assembly::open(disk_, *stored_, viewer, ranks),
                          std::move(info), viewer, Source::disk};
  }

  Finding on_damage(const CheckpointId& id, const CorruptCheckpoint& error) override {
    // A live job has removed it.
    if (stored_ && !stored_->disk_of(stored_->ranks().first())->exists(paths::record(id)))
      return Finding::overtaken;
    const auto* damage = dynamic_cast<const DamagedPack*>(&error);
    if (damage == nullptr || context_.session == nullptr) return Finding::damaged;
    try {
      context_.session->request(protocol::Damaged{{damage->pack()}}, "the daemon to note the damage");
    } catch (const Error& failure) {
      context_.warn(cat("cannot note the damage, so new checkpoints may share it: ", failure.what()));
    }
    return Finding::damaged;
  }

  // One node may see a commit before another does.
  Finding supply(const CheckpointId& id, Finding finding,
                 const std::function<Finding()>& /*try_again*/) override {
    constexpr double kLookAgain_s = 0.6;
    if (finding != Finding::absent) return finding;
    const auto any = context_.group.max(
        {disk_.exists(paths::commit_marker(id)) && !disk_.exists(paths::tombstone(id)) ? 1 : 0,
         gaps_.contains(id) ? std::int64_t{context_.group.rank()} : -1});
    if (any[1] >= 0) gaps_[id] = context_.group.share(gaps_[id], static_cast<std::uint32_t>(any[1]));
    if (any[0] == 0 || any[1] >= 0) return finding;
    sleep_seconds(kLookAgain_s);
    return Finding::overtaken;
  }

  void on_restored(const CheckpointId& id, bool named_no_step) override {
    if (named_no_step && !gaps_.empty() && gaps_.rbegin()->first > id)
      context_.warn(cat(gaps_.rbegin()->second, ". Using step ", id.step, " instead"));
  }

  void refuse_if_lost(const std::function<bool(const CheckpointId&)>& /*is_wanted*/) override {
    if (!gaps_.empty()) fail(ErrorCode::not_found, gaps_.rbegin()->second);
  }

  bool is_empty() override {
    return std::ranges::none_of(folders_of_node(disk_), [this](const std::string& name) {
      return holds_checkpoints(*folder_of(disk_, name));
    });
  }

 private:
  [[nodiscard]] Viewer viewer_of(const Record& record) const {
    Viewer viewer = context_.viewer;
    if (viewer.world_size == 0) viewer.world_size = record.size_of_job();
    if (viewer.rank >= viewer.world_size)
      fail(ErrorCode::invalid_argument, "there is no rank ", viewer.rank, " in a job of ", viewer.world_size);
    return viewer;
  }

  void find(const CheckpointId& id, Parts parts) {
    // A look at all parts follows one at the rank's own, and the record may be large.
    if (parts == Parts::all && stored_ && stored_->record().id == id) return;
    stored_.reset();
    stored_ = StoredParts::find(disk_, id);
  }

  Assembly by_outline(const Viewer& viewer) {
    const auto manifests = std::make_shared<std::map<std::uint32_t, Manifest>>();
    const auto read = [stored = *stored_, manifests](std::uint32_t rank, const ReadOptions& options) {
      if (!manifests->contains(rank)) manifests->emplace(rank, stored.read(rank));
      read_chunks(*stored.disk_of(rank), manifests->at(rank), options);
    };
    return {disk_, outline_->take_parts(read), viewer};
  }

  const SourceQuery& query_;
  const RestoreContext& context_;
  Disk& disk_;
  std::vector<CheckpointId> listed_;
  std::optional<StoredParts> stored_;
  std::optional<Outline> outline_;
  std::map<CheckpointId, std::string> gaps_;  // says which parts are on other nodes
};

}  // namespace

std::unique_ptr<SnapshotSource> disk_source(SourceQuery& query) {
  const Peers* peers = query.context.peers;
  return peers != nullptr && peers->own_disks() ? nullptr : std::make_unique<DiskSource>(query);
}

}  // namespace ckptd
