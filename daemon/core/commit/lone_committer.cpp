// Commits the snapshots of a job of one rank, each in a single write (store/history/archive.hpp).

#include "daemon/core/commit/committer.hpp"

namespace ckptd {
namespace {

class LoneCommitter final : public Committer {
 public:
  CommitWork prepare_write(const SlotState& snapshot, const SnapshotHeader& /*header*/) override {
    return [snapshot](const WriteContext& write) {
      auto access = write.target.lock_archive();
      CommitResult result = CommitResult::committed(access.commit(
          write.source, snapshot.cause, snapshot.protect, write.target.config.write, write.pacer));
      // Before the trainer is told, so that the history which it then sees already follows retention.
      write.deleter.apply_retention(access);
      return result;
    };
  }
};

}  // namespace

CommitterKind lone_committer_kind() {
  return {
      .applies = [](const Config&, std::uint32_t world_size) { return world_size <= 1; },
      .duties = [](const protocol::Open&) { return Duties{.leads_job = true, .maintains_directory = true}; },
      .make = [](const CommitterContext&) -> std::unique_ptr<Committer> {
        return std::make_unique<LoneCommitter>();
      },
  };
}

}  // namespace ckptd
