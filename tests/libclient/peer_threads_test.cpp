// Ranks as threads that take themselves for nodes, against the real daemon. This is the peers' test under
// TSan.

#include <algorithm>

#include "libclient/api/open.hpp"
#include "libclient/session/opening.hpp"
#include "libclient/session/socket_session.hpp"
#include "tests/support/mail.hpp"
#include "tests/support/thread_ranks.hpp"

namespace ckptd::test {
namespace {

std::shared_ptr<Client> open_as_node(const std::filesystem::path& directory, Options options) {
  const std::uint32_t rank = options.rank.value();
  options.on_wait = [] {};
  const auto fd = std::make_shared<Fd>(make_run_directory(directory));
  const Surroundings around{.inquire =
                                [rank](const protocol::Inquire& inquiry) {
                                  protocol::Introduced own = SocketSession::inquire(inquiry, "", [] {});
                                  own.node = std::uint64_t{2} * rank;
                                  return own;
                                },
                            .connect =
                                [fd](protocol::Open open) {
                                  return std::make_unique<SocketSession>(duplicate(fd->get()),
                                                                         std::move(open), "", [] {});
                                }};
  return join_attempt(open_disk(directory),
                      Group(rank, options.world_size.value(), options.all_reduce_max, options.on_wait),
                      open_request(directory, options), options, around);
}

Value own_state_at(std::int64_t step, std::uint32_t rank) {
  Random random(10 * step + rank);
  return Dict{{"w", shard(random_tensor(random, DType::uint8, {300'000}), {900'000}, {rank * 300'000})}};
}

TEST_CASE("Copies, commits and a rebuild go on beside the saves, and leave no message pending") {
  Daemon daemon;
  for (const std::int64_t first : {0, 40}) {
    Mail mail(3);
    run_ranks(3, [&](Options options) {
      const std::uint32_t rank = options.rank.value();
      options.config = "peers.copies = 1\nstorage.shared = false\npolicy.every = 10\nretention.keep_last = 2";
      options.transport = mail.of(rank);
      const auto client = open_as_node(daemon.root / cat("node-", rank), options);
      const Value into = own_state_at(0, rank);
      const auto restored = client->restore(&into, {});
      if ((restored ? restored->step : 0) != first || dump(into) != dump(own_state_at(first, rank)))
        fail(ErrorCode::mismatch, "the state did not come back");
      for (std::int64_t step = first + 1; step <= first + 40; ++step)
        client->save(step, own_state_at(step, rank), {}, {});
      client->close();
    });
    CHECK(mail.pending() == 0);
    daemon.restart();
    std::filesystem::remove_all(daemon.root / "node-0");
  }
}

TEST_CASE("A node's partners are on other hosts, where there are any") {
  Random random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Topology::Name> names(2 + random() % 10);
    for (Topology::Name& name : names) name.host = (name.node = random() % 6) % (1 + trial % 3);
    for (std::uint32_t rank = 0; rank < names.size(); ++rank) {
      const Topology topology(rank, names);
      const bool has_other_host =
          std::ranges::any_of(names, [&](const auto& other) { return other.host != names[rank].host; });
      for (const std::uint32_t keeper : topology.partners(1).keepers) {
        REQUIRE(names[keeper].node != names[rank].node);
        REQUIRE((names[keeper].host != names[rank].host) == has_other_host);
        REQUIRE(std::ranges::count(Topology(keeper, names).partners(1).owners, rank) == 1);
      }
    }
  }
}

}  // namespace
}  // namespace ckptd::test
