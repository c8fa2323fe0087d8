// The contract of Disk, which io_uring, threads and the simulated volume must all keep.

#include <algorithm>
#include <cstring>
#include <set>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/state/tree.hpp"
#include "store/disk/transfers.hpp"
#include "store/format/files.hpp"
#include "tests/simulation/volume.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

struct AnyDisk : TempDir {
  // Each call stands for another process.
  std::shared_ptr<Disk> mount() {
    if (kind == "simulated") return volume.mount();
    return open_disk(open_directory(root), root,
                     {.io = kind == "threads" ? IoMode::threads : IoMode::automatic});
  }

  const std::string kind = GENERATE("io_uring", "threads", "simulated");
  Volume volume{1};
  const std::shared_ptr<Disk> disk = mount();
};

int errno_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const SystemError& error) {
    return error.number();
  }
  return 0;
}

TEST_CASE_METHOD(AnyDisk, "Every disk treats what is missing and what exists alike") {
  CHECK((!disk->open("none", false) && !disk->size_of("a/none") && disk->list("none").empty()));
  disk->remove("none");
  disk->remove_directory("none");
  CHECK(errno_of([&] { disk->create("a/file", false); }) == ENOENT);
  CHECK(errno_of([&] { disk->sync_directory("a"); }) == ENOENT);
  disk->make_directory("a");
  disk->make_directory("a");
  touch_file(*disk, "a/file");
  CHECK(errno_of([&] { disk->create("a/file", false); }) == EEXIST);
  disk->remove_directory("a");
  CHECK(disk->list("a") == std::vector<std::string>{"file"});
  disk->remove("a/file");
  disk->remove_directory("a");
  CHECK(!disk->exists("a"));
}

TEST_CASE_METHOD(AnyDisk,
                 "On every disk a link never replaces, and a rename replaces all but a full directory") {
  CHECK((publish_file(*disk, "name", "first") && !publish_file(*disk, "name", "second")));
  const auto held = disk->open("name", false);
  replace_file(*disk, "name", "the third");
  CHECK((read_file(*disk, "name", kKiB) == "the third" && held->size() == 5));
  for (const char* directory : {"a", "b"}) disk->make_directory(directory);
  touch_file(*disk, "b/file");
  CHECK((!disk->rename("a", "b") && disk->rename("b", "c") && disk->exists("c/file") && !disk->exists("b")));
}

TEST_CASE_METHOD(AnyDisk, "On every disk a lock has one holder, and passes on its note") {
  auto lock = disk->try_lock("lock");
  CHECK((lock->swap_note(5) == 0 && !mount()->try_lock("lock")));
  lock.reset();
  CHECK(mount()->try_lock("lock")->swap_note(6) == 5);
}

TEST_CASE_METHOD(AnyDisk,
                 "On every disk queued transfers move all their bytes, and a read ends with the file") {
  constexpr std::size_t kPiece = 3 * kBlockBytes;
  constexpr std::size_t kPieces = 20;
  Random random(1);
  const IoBuffer in(kPieces * kPiece);
  const IoBuffer out(kPieces * kPiece);
  std::ranges::copy(random_bytes(random, in.bytes().size()), in.bytes().begin());
  Transfers transfers(*disk, 4);
  std::shared_ptr<File> file = disk->create("file", true);
  for (std::size_t i = kPieces; i-- > 0;)
    transfers.write(file, i * kPiece, in.bytes().subspan(i * kPiece, kPiece), [] {});
  transfers.finish_all();
  const std::size_t size = in.bytes().size() - 100;
  file->truncate(size);
  file->sync();
  file->close();

  file = disk->open("file", true);
  std::int64_t moved = 0;
  for (std::size_t i = 0; i < kPieces; ++i)
    transfers.read(file, i * kPiece, out.bytes().subspan(i * kPiece, kPiece),
                   [&moved](std::int64_t count) { moved += count; });
  transfers.finish_all();
  CHECK((std::cmp_equal(moved, size) && std::memcmp(in.bytes().data(), out.bytes().data(), size) == 0));
}

TEST_CASE("A simulated power cut keeps what was synced, and does every harm to the rest") {
  std::set<std::optional<std::size_t>> sizes;
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    Volume volume(seed);
    const auto disk = volume.mount();
    replace_file(*disk, "synced", "whole");
    disk->create("unsynced", false)->write_some(0, to_bytes("abc"));
    volume.cut_power();
    CHECK(errno_of([&] { disk->exists("synced"); }) == EIO);
    REQUIRE(read_file(*volume.mount(), "synced", kKiB) == "whole");
    sizes.insert(volume.mount()->size_of("unsynced"));
  }
  CHECK((sizes == std::set<std::optional<std::size_t>>{std::nullopt, 0, 1, 2, 3}));
}

}  // namespace
}  // namespace ckptd::test
