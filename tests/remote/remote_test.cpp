// The parts of the remote tier that need no server. The test_*.py files beside this have the rest.

#include "remote/address.hpp"
#include "remote/backlog.hpp"
#include "remote/survey.hpp"
#include "store/history/retention.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {

TEST_CASE("A connection string's parameters are hidden however they are quoted", "[remote]") {
  const std::string url =
      R"(:s3,flag,key=plain-secret,secret='it''s, a:"secret"',endpoint="http://h:1":bucket/a,b)";
  REQUIRE(remote::url_fault(url).empty());
  CHECK(remote::shown_url(url) == ":s3,***:bucket/a,b");
  CHECK(remote::without_secrets("no " + url + R"( or it's, a:"secret" or "it's, a:\"secret\"" plain-secret)",
                                url) == R"(no :s3,***:bucket/a,b or *** or "***" ***)");
  for (const std::string plain : {"s3:bucket/a,b=c:d", "/mnt/a,b=c:d", "s3:"}) {
    CHECK(remote::url_fault(plain).empty());
    CHECK(remote::shown_url(plain) == plain);
  }
  for (const char* bad : {"", "s3", "./a:b", ":s3,key='open:b", ":s3,endpoint=http://h:b", ":local:runs"})
    CHECK_FALSE(remote::url_fault(bad).empty());
}

TEST_CASE("Only names that ckptd makes are taken for its own on a remote", "[remote]") {
  const remote::Claim claim{12, 0xabc, "0f-1"};
  CHECK(remote::Claim::parse(claim.path()).value().nonce == 0xabc);
  for (const char* path : {"claims/", "claims/12", "claims/12.abc.0f-1", "claims/0012.0000000000000abc.0f/x"})
    CHECK_FALSE(remote::Claim::parse(path));
  CHECK(remote::checkpoint_file_at("marks/0001-000000002.pinned").value().id == CheckpointId{1, 2});
  for (const char* path :
       {"marks", "checkpoints/1-2/metadata.json", "checkpoints/0001-000000002", "x/0001-000000002/y"})
    CHECK_FALSE(remote::checkpoint_file_at(path));
  CHECK(remote::pack_at("old/packs/0001-000000002.r0.ab.0.pack").empty());
}

TEST_CASE("A remote of any speed gets checkpoints, and local retention spares a bounded number", "[remote]") {
  const std::uint64_t seed = GENERATE(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12);
  Random random(seed);
  const std::uint64_t most = 1 + random() % 4;
  const std::uint64_t commits_per_upload = 1 + random() % 6;
  const Retention local_rules{.keep_last = 1 + random() % 3};
  Catalog catalog{.retention = {.keep_last = 1 + random() % 9, .keep_every = random() % 7}};
  std::map<CheckpointId, Entry> local;
  std::optional<CheckpointId> under_way;
  std::set<CheckpointId> uploaded;
  const auto next_upload = [&] {
    if (under_way) {
      REQUIRE(uploaded.insert(*under_way).second);
      catalog.whole[*under_way] = local.at(*under_way);
    }
    const remote::Backlog backlog = remote::Backlog::of(local, catalog);
    for (const CheckpointId& id : plan_removals(catalog.whole, catalog.retention)) {
      if (!backlog.kept.contains(id)) catalog.whole.erase(id);
    }
    under_way = backlog.waiting.empty() ? std::nullopt : std::optional(*backlog.waiting.rbegin());
  };
  for (std::int64_t step = 1; step <= 60; ++step) {
    const CheckpointId id{1, step};
    local[id] = {{.id = id, .temporary = random() % 2 == 0, .packs = {{id.name(), 100}}}, {}};
    auto removals = plan_removals(local, local_rules);
    const std::size_t planned = removals.size();
    remote::Backlog::of(local, catalog).defer_removals(removals, most, under_way);
    REQUIRE(planned - removals.size() <= most);
    for (const CheckpointId& removed : removals) local.erase(removed);
    if (step % commits_per_upload == 0) next_upload();
  }
  CHECK(uploaded.size() >= 60 / commits_per_upload - 1);
  for (next_upload(); under_way;) next_upload();
  CHECK(catalog.whole.rbegin()->first.step == 60);
}

}  // namespace ckptd::test
