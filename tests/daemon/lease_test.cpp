// When a lease counts as given up, with the clock in the test's hands.

#include "common/os/fail.hpp"
#include "common/state/tree_codec.hpp"
#include "daemon/core/commit/joint_write.hpp"
#include "daemon/core/run/run_lease.hpp"
#include "store/format/files.hpp"
#include "store/format/locks.hpp"
#include "tests/support/dense_chunks.hpp"
#include "tests/support/forwarding_disk.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

// A run whose rank 0 is on this node, and whose rank 1, on another, last renewed its lease at kRenewed.
struct TwoNodes : TempDir {
  static constexpr double kRenewed = 1000;
  static constexpr std::uint64_t kNonce = 7;

  TwoNodes() { RunFile::read_or_create(*disk, "run", {}, 1); }

  [[nodiscard]] Attempt lease_of(std::uint32_t rank, const ProcessId& trainer) const {
    return {.number = 1,
            .nonce = kNonce,
            .trainer = trainer,
            .directory_inode = disk->identity().inode,
            .started = kRenewed,
            .renewed = kRenewed,
            .rank = rank,
            .world_size = 2};
  }

  // Neither has a daemon afterwards.
  void start_job(const ProcessId& first) const {
    REQUIRE(Lease::begin(disk, lease_of(0, first)));
    Lease::join(disk, lease_of(1, {"other", "another boot", 1, 1, 1}));
  }

  std::shared_ptr<Disk> disk = open_disk(open_directory(root), root, {});
};

class SharedDisk final : public ForwardingDisk {
 public:
  using ForwardingDisk::ForwardingDisk;
  [[nodiscard]] bool may_be_shared() const override { return true; }
};

// A shared file system that has no room even for an empty file.
class FullDisk final : public ForwardingDisk {
 public:
  using ForwardingDisk::ForwardingDisk;
  std::unique_ptr<File> create(Path path, bool /*direct*/) override { throw SystemError(ENOSPC, path); }
  [[nodiscard]] bool may_be_shared() const override { return true; }
};

TEST_CASE_METHOD(TwoNodes, "A job is over when a trainer is seen to be dead, not when it cannot be seen") {
  const bool is_hidden = GENERATE(false, true);
  ProcessId trainer = ProcessId::self();
  ++(is_hidden ? trainer.pid_namespace : trainer.start_ticks);
  start_job(trainer);
  const auto obstacle = find_obstacle(*disk, 1, kRenewed + kSilence_s + 1, ProcessId::self());
  REQUIRE(obstacle.has_value() == is_hidden);
}

TEST_CASE_METHOD(TwoNodes, "A silent node's time counts from the end of a slow offer") {
  start_job(ProcessId::self());
  announce_successor(*disk, 1);
  const FlatTree flat = flatten(Dict{{"step", 1}});
  const DenseChunks snapshot{{.id = {1, 1}, .nonce = kNonce, .world_size = 2}, {flat.tree, {}, {}, "null"}};
  const auto at = [](double now_s) {
    return JointWrite::Situation{{Cause::trainer_died, false}, now_s, kRenewed + now_s};
  };
  JointWrite write(disk, snapshot.header());
  Pacer pacer;
  REQUIRE(write.advance(at(0), snapshot, {}, pacer) == CommitState::open);
  REQUIRE_FALSE(write.has_work(at(kSilence_s + 1)));
  REQUIRE(write.has_work(at(2 * kSilence_s + 2)));
}

TEST_CASE_METHOD(TwoNodes, "A slow opening does not let the lease of the job before it go silent") {
  double now = kRenewed;
  const auto clock = [&now] { return now; };
  const protocol::Open request{.world_size = 2, .process = ProcessId::self()};
  RunLease first(disk, request, {}, {true, true});
  REQUIRE_FALSE(first.claim(clock));
  RunLease second(disk, request, {}, {true, true});
  second.succeed(first, Attempt::State::crashed, now);
  REQUIRE_FALSE(second.claim(clock, [&now] {
    now += 30;
    return 0U;
  }));
  for (const std::uint32_t number : {1U, 2U}) REQUIRE(Attempt::read(*disk, number).value().renewed == now);
}

TEST_CASE_METHOD(TwoNodes, "A holder whose claim another node has removed neither commits nor deletes") {
  const auto shared = std::make_shared<SharedDisk>(disk);
  const FlatTree flat = flatten(Dict{{"step", 1}});
  Pacer pacer;
  Archive archive(shared);
  auto access = archive.lock(1);
  const auto commit = [&](std::int64_t step) {
    const DenseChunks snapshot{{.id = {1, step}, .nonce = kNonce}, {flat.tree, {}, {}, "null"}};
    access.commit(snapshot, Cause::demanded, false, {}, pacer);
  };
  commit(1);
  commit(2);
  REQUIRE(access.remove({{1, 1}}).size() == 1);
  for (const std::string& name : disk->list("locks")) {
    if (name.starts_with("write.claim.")) disk->remove("locks/" + name);
  }
  const std::vector<CheckpointId> second{{1, 2}};
  CHECK_FAILS(commit(3), io, "has lapsed");
  CHECK_FAILS(access.remove(second), io, "has lapsed");
  CHECK_FAILS(access.sweep(pacer), io, "has lapsed");
  REQUIRE(newest_record(*disk).value().id.step == 2);
  REQUIRE(disk->exists(paths::manifest({1, 1}, 0)));
}

TEST_CASE_METHOD(TwoNodes, "On a full shared disk, flock alone allows leftovers to be freed") {
  FullDisk full(disk);
  REQUIRE(lock_on_all_nodes(full, paths::kWriteLock, 1)->enforced());
}

}  // namespace
}  // namespace ckptd::test
