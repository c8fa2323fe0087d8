#include "daemon/core/base/siblings.hpp"
#include "store/chunks/parent.hpp"
#include "store/format/files.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

// Step N has written packs of these sizes, on each of `ranks`.
Record record_with_bases(const std::vector<std::vector<std::uint64_t>>& sizes, std::uint32_t ranks = 1) {
  Record record{.id = {1, std::ssize(sizes)}, .manifests = std::vector<std::string>(ranks)};
  for (std::int64_t step = 0; step < std::ssize(sizes); ++step) {
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      for (const std::uint64_t size_bytes : sizes[step])
        record.packs[pack_name({1, step}, rank, 0, record.packs.size())] = size_bytes;
    }
  }
  return record;
}

TEST_CASE("Only small bases are merged, and only when there are too many", "[store]") {
  using Sizes = std::vector<std::vector<std::uint64_t>>;
  CHECK(bases_to_merge(record_with_bases(Sizes(kMostSmallBases, {kKiB}))).empty());
  CHECK(bases_to_merge(record_with_bases(Sizes(600, {kKiB}))).size() == 600);
  // What counts is how much one rank would have to write again.
  CHECK(bases_to_merge(record_with_bases(Sizes(30, {32 * kMiB, 32 * kMiB}))).empty());
  CHECK(bases_to_merge(record_with_bases(Sizes(30, {32 * kMiB}), 4)).size() == 30);

  Sizes frozen_and_growing(kMostSmallBases + 1, {kKiB});
  frozen_and_growing[0] = {kMiB};
  const auto merged = bases_to_merge(record_with_bases(frozen_and_growing));
  CHECK((merged.size() == kMostSmallBases && !merged.contains({1, 0})));
}

TEST_CASE("A record that no reader would take is never serialized", "[store][format]") {
  Record record = record_with_bases({{1}});
  record.detail.assign(limits::kRecordBytes, 'x');
  CHECK_THROWS_AS(record.serialize(), TooLarge);
}

TEST_CASE("Of a commit's ranks on one daemon, one watches, and the others hear each piece of news once") {
  Sibling::Table table;
  int heard = 0;
  int heard_elsewhere = 0;
  const SnapshotHeader header{.id = {1, 5}, .nonce = 7};
  auto first = std::make_unique<Sibling>(table, header, [] { FAIL("it heard its own news"); });
  Sibling second(table, header, [&heard] { ++heard; });
  Sibling of_next_step(table, {.id = {1, 6}, .nonce = 7}, [&heard_elsewhere] { ++heard_elsewhere; });
  CHECK((first->try_to_watch() && !second.try_to_watch() && of_next_step.try_to_watch()));
  CHECK((first->cache() == second.cache() && second.cache() != of_next_step.cache()));

  first->announce(Sibling::News::assigned);
  second.announce(Sibling::News::assigned);
  first->announce(Sibling::News::decided);
  CHECK((heard == 2 && heard_elsewhere == 0));
  first.reset();
  CHECK((second.try_to_watch() && second.count() == 1));
}

}  // namespace
}  // namespace ckptd::test
