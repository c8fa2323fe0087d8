// Copies of checkpoints, under removals and power cuts.

#include "store/history/copy.hpp"

#include "ckptd/checkpointer.hpp"
#include "store/commit/joint.hpp"
#include "store/format/files.hpp"
#include "store/history/install.hpp"
#include "store/history/verify.hpp"
#include "tests/simulation/volume.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

struct RunToCopy : Daemon {
  RunToCopy() {
    Random random(1);
    const Tensor frozen = random_weights(random, 3000);
    Checkpointer checkpointer(run);
    for (const std::int64_t step : {1, 2}) {
      checkpointer.save(step, Dict{{"frozen", frozen}, {"tuned", random_weights(random, 2000)}}).wait();
    }
    checkpointer.close();
    source = open_disk(run);
    for (const CheckpointId& id : list_checkpoints(*source)) ids.insert(id);
  }

  static void copy_into(CheckpointCopy& copy, Disk& to) {
    for (const char* folder : {paths::kCheckpoints, paths::kPacks}) to.make_directory(folder);
    to.sync_directory(".");
    copy.write(to, [](std::uint64_t, std::uint64_t) {});
  }

  std::shared_ptr<Disk> source;
  std::set<CheckpointId> ids;
};

}  // namespace

TEST_CASE_METHOD(RunToCopy, "A copy outlives the removal of the checkpoints whose packs it holds", "[copy]") {
  CheckpointCopy holding({source}, ids, 100);
  CheckpointCopy without_descriptors({source}, ids, 0);
  for (const char* folder : {paths::kCheckpoints, paths::kPacks}) std::filesystem::remove_all(run / folder);
  Volume volume(1);
  const auto to = volume.mount();
  CHECK_THROWS_AS(copy_into(without_descriptors, *to), CheckpointRemoved);
  copy_into(holding, *to);
  CHECK(verify_run(*to, {}).whole.size() == 2);
}

TEST_CASE_METHOD(RunToCopy, "A power cut during a copy leaves no record without its bytes", "[copy]") {
  for (int cut_at = 0;; ++cut_at) {
    Volume volume(cut_at);
    int operations = 0;
    volume.intercept = [&](const Volume::Operation&) {
      if (operations++ == cut_at) volume.cut_power();
      return 0;
    };
    CheckpointCopy copy({source}, ids, 100);
    const bool has_ended = !thrown_by([&] { copy_into(copy, *volume.mount()); }).code;
    volume.intercept = [](const Volume::Operation&) { return 0; };
    volume.cut_power();
    const Verdict verdict = verify_run(*volume.mount(), {});
    CAPTURE(cut_at);
    REQUIRE(verdict.damaged.empty());
    if (!has_ended) continue;
    CHECK(verdict.whole.size() == 2);
    CHECK(cut_at > 20);
    break;
  }
}

TEST_CASE_METHOD(RunToCopy, "A checkpoint from elsewhere stays in a directory that had given its step up",
                 "[copy]") {
  const CheckpointId id = *ids.begin();
  const Record record = read_record(*source, id).value();
  std::filesystem::create_directories(run / "other" / paths::checkpoint(id));
  const auto to = open_disk(run / "other");
  REQUIRE(give_up(*to, id));

  StagedDisk staged(*to, "incoming");
  std::vector<std::string> files = record.manifest_paths();
  files.push_back(paths::record(id));
  for (const auto& [name, size_bytes] : record.packs) files.push_back(paths::pack(name));
  for (const std::string& path : files) {
    std::filesystem::create_directories((run / "other/incoming" / path).parent_path());
    std::filesystem::copy_file(run / path, run / "other/incoming" / path);
    staged.add(path);
  }
  install_checkpoint(*to, staged, {record, {}}, [] {});

  CHECK_FALSE(give_up(*to, id));  // as a late rank or the deleter would try
  CHECK(find_damage(*to, record, {}).empty());
}

}  // namespace ckptd::test
