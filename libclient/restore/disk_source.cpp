// The checkpoints in the run's directory.

#include "common/os/system.hpp"
#include "libclient/restore/snapshot_source.hpp"
#include "store/chunks/chunk_reader.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

class DiskSource final : public SnapshotSource {
 public:
  explicit DiskSource(SourceQuery& query) : query_(query), context_(query.context), disk_(context_.disk) {}

  void list(Candidates& candidates) override {
    listed_ = list_checkpoints(disk_);
    candidates.ids.insert(listed_.begin(), listed_.end());
    if (!query_.wants_best) return;
    History history = History::read(disk_);
    candidates.entries.merge(history.entries);
    candidates.damaged.merge(history.damaged);
  }

  bool has_changed_since_listed() override { return listed_ != list_checkpoints(disk_); }

  Lookup open(const CheckpointId& id, Parts parts) override {
    // A look at all parts follows one at the rank's own, and the record may be large.
    const bool follows_own = std::exchange(last_asked_, parts) == Parts::own && parts == Parts::all;
    if (!follows_own || !record_ || record_->id != id) {
      record_.reset();
      record_ = read_record(disk_, id);
    }
    if (!record_) return Finding::absent;
    if (query_.wants_healthy && !record_->healthy) return Finding::unhealthy;
    const Viewer viewer = viewer_of(*record_);
    if (parts == Parts::own && (viewer.world_size != record_->manifests.size() || query_.wants_whole_tensors))
      return Finding::needs_all_parts;
    return OpenedSnapshot{parts == Parts::all ? Assembly::open(disk_, *record_, viewer) : own_part(viewer),
                          record_->info(disk_.root(), read_marks(disk_, id)), viewer, Source::disk};
  }

  Finding on_damage(const CheckpointId& id, const CorruptCheckpoint& error) override {
    // A live job has removed it.
    if (record_ && !disk_.exists(paths::record(id))) return Finding::overtaken;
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
    if (finding != Finding::absent ||
        !context_.group.any(disk_.exists(paths::commit_marker(id)) && !disk_.exists(paths::tombstone(id))))
      return finding;
    sleep_seconds(kLookAgain_s);
    return Finding::overtaken;
  }

  bool is_empty() override { return !holds_checkpoints(disk_); }

 private:
  [[nodiscard]] Viewer viewer_of(const Record& record) const {
    Viewer viewer = context_.viewer;
    if (viewer.world_size == 0) viewer.world_size = record.manifests.size();
    if (viewer.rank >= viewer.world_size)
      fail(ErrorCode::invalid_argument, "there is no rank ", viewer.rank, " in a job of ", viewer.world_size);
    return viewer;
  }

  [[nodiscard]] Assembly own_part(const Viewer& viewer) const {
    std::vector<Part> own;
    own.push_back({read_manifest(disk_, *record_, viewer.rank)});
    return {disk_, std::move(own), viewer};
  }

  const SourceQuery& query_;
  const RestoreContext& context_;
  Disk& disk_;
  std::vector<CheckpointId> listed_;
  std::optional<Record> record_;
  Parts last_asked_ = Parts::all;  // of the candidate in hand
};

}  // namespace

std::unique_ptr<SnapshotSource> disk_source(SourceQuery& query) {
  return std::make_unique<DiskSource>(query);
}

}  // namespace ckptd
