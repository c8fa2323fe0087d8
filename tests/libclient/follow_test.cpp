// Following a run. `allocate` runs between the daemon's offer and the copy, so a test that saves in it is a
// trainer which outruns its follower.

#include <algorithm>

#include "ckptd/follow.hpp"
#include "common/os/system.hpp"
#include "libclient/session/admin.hpp"
#include "libclient/session/slot_loan.hpp"
#include "tests/support/fake_cuda.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

constexpr auto kFollowerPatience = std::chrono::seconds(60);
constexpr std::int64_t kFollowedChunk = 1 << 20;

// Each step changes one of the state's chunks, in turn.
struct FollowedJob : Daemon {
  void open(int slots, std::int64_t chunks = 1) {
    weights = random_tensor(random, DType::uint8, {chunks * kFollowedChunk});
    checkpointer.emplace(run, Options{.config = "policy.every = 0\npolicy.interval = 'off'\nring.slots = " +
                                                std::to_string(slots)});
    save(4);
    // The daemon makes the slots in the background, and until the last is there none can be spared.
    const auto made = [] { return admin::status()->at("runs").as_list()[0].at("slots").as_int(); };
    for (int i = 0; i < 6000 && made() < slots; ++i) sleep_seconds(0.01);
  }

  void save(int count) {
    for (; count > 0; --count) {
      ++step;
      bytes_of(weights)[step * kFollowedChunk % weights.shape[0]] = static_cast<std::byte>(step);
      REQUIRE(!checkpointer->save(step, Dict{{"weights", weights}}).skipped());
      saved[step] = content();
    }
  }

  // It is `steps` saves slower than the trainer at its first `times` reads.
  Follower slow_follower(
      int steps, int times, const std::function<void()>& meanwhile = [] {}) {
    return follow(run, {.timeout = kFollowerPatience, .allocate = [=, this](const Value& like) mutable {
                          if (times-- > 0) {
                            save(steps);
                            meanwhile();
                          }
                          return Tensor::zeros(DType::uint8, like.as_tensor().shape);
                        }});
  }

  std::int64_t next_step(Follower& follower) {
    const Restored restored = follower.next().value();
    CHECK(restored.source == Source::memory);
    CHECK(std::ranges::equal(bytes_of(restored.state.at("weights").as_tensor()), saved.at(restored.step)));
    return restored.step;
  }

  [[nodiscard]] Bytes content() const { return {bytes_of(weights).begin(), bytes_of(weights).end()}; }

  Random random{1};
  Tensor weights;
  std::int64_t step = 0;
  std::map<std::int64_t, Bytes> saved;
  std::optional<Checkpointer> checkpointer;
};

// Of a full ring whose oldest snapshot, number 1, is leased.
std::uint64_t snapshot_replaced(std::uint64_t slot_count, LateAlarm late_alarm, bool is_firm) {
  std::vector<std::shared_ptr<Slot>> slots;
  while (slots.size() < slot_count) {
    slots.push_back(Slot::create(0, kBlockBytes));
    slots.back()->exchange({.phase = Phase::empty}, {.phase = Phase::ready, .sequence = slots.size()});
  }
  slots[0]->lease().sequence = 1;
  slots[0]->lease().firm_sequence = is_firm ? 1 : 0;
  const auto loan = SlotLoan::try_acquire(slots, 0, late_alarm);
  const auto is_taken = [&loan](const auto& slot) { return slot.get() == &loan->slot(); };
  return 1 + (std::ranges::find_if(slots, is_taken) - slots.begin());
}

}  // namespace

TEST_CASE("A lease gives way to the snapshot that a late alarm needs, unless it is firm", "[follow]") {
  CHECK(snapshot_replaced(3, LateAlarm::none, false) == 2);
  CHECK(snapshot_replaced(3, LateAlarm::possible, false) == 1);
  CHECK(snapshot_replaced(3, LateAlarm::possible, true) == 2);
  CHECK(snapshot_replaced(3, LateAlarm::heard, false) == 2);
  CHECK(snapshot_replaced(4, LateAlarm::possible, false) == 2);
  CHECK(snapshot_replaced(2, LateAlarm::possible, true) == 1);
}

TEST_CASE_METHOD(FollowedJob, "A follower that is always slower than the trainer gets the states it began",
                 "[follow]") {
  open(3);
  Follower follower = slow_follower(3, 100);
  for (int i = 0; i < 2; ++i) {
    // On a machine so busy that a lease lapses, the next is longer.
    const std::int64_t taken = next_step(follower);
    CHECK(taken == step - 3);
  }
}

TEST_CASE_METHOD(FollowedJob, "A trainer that needs the slot breaks the lease, and the follower reads again",
                 "[follow]") {
  open(2);
  Follower follower = slow_follower(2, 2);
  CHECK(next_step(follower) == 8);
}

TEST_CASE_METHOD(FollowedJob, "A follower that never gets to its end times out and says why", "[follow]") {
  open(2);
  Follower follower = follow(run, {.timeout = std::chrono::seconds(0), .allocate = [this](const Value& like) {
                                     save(2);
                                     saved.clear();
                                     return Tensor::zeros(DType::uint8, like.as_tensor().shape);
                                   }});
  CHECK_FAILS(follower.next(), timeout, "faster than they can be read");
}

TEST_CASE_METHOD(FollowedJob, "Of two slow followers, the one that loses its lease joins the other's",
                 "[follow]") {
  open(3);
  std::int64_t second_step = 0;
  Follower second = slow_follower(3, 1);
  Follower first = slow_follower(2, 1, [&] { second_step = next_step(second); });
  const std::int64_t first_step = next_step(first);
  CHECK(first_step == second_step);
}

TEST_CASE_METHOD(FollowedJob, "The pool does not grow to keep a follower's old snapshot", "[follow]") {
  open(3, 8);
  save(12);  // by now the pool has room for few changes
  const auto reserved = [] { return admin::status()->at("memory_reserved").as_int(); };
  const std::int64_t before = reserved();
  REQUIRE(before < 16 * kFollowedChunk);
  Follower follower = slow_follower(0, 1, [&] {
    for (int i = 0; i < 9; ++i) {
      save(1);
      CHECK(reserved() <= before);
    }
  });
  CHECK(next_step(follower) == step);
}

TEST_CASE_METHOD(FollowedJob, "A follower's tensor on a GPU gets only the chunks that changed",
                 "[follow][cuda]") {
  fake_cuda::reset();
  open(3, 8);
  Tensor target =
      Tensor::view(fake_cuda::allocate(1, Bytes(weights.size_bytes())), DType::uint8, weights.shape);
  target.memory = Memory::cuda;
  Value into = Dict{{"weights", target}};
  Follower follower = follow(run, {.timeout = kFollowerPatience});
  const auto bytes_sent = [&] {
    const std::size_t before = fake_cuda::counts().uploaded_bytes;
    CHECK(follower.next(into)->step == step);
    CHECK((fake_cuda::peek(target.data) == content()));
    return fake_cuda::counts().uploaded_bytes - before;
  };
  CHECK(bytes_sent() == weights.size_bytes());
  save(2);
  CHECK(bytes_sent() == 2 * kFollowedChunk);
  fake_cuda::launch_fill(target.data, std::byte{7});  // as when an adapter is merged into the weights
  save(1);
  CHECK(bytes_sent() == weights.size_bytes());
  CHECK(fake_cuda::counts().pinned_ranges == 0);  // the daemon could not free pinned pages

  checkpointer->finish();
  CHECK(!follower.next(into));
}

}  // namespace ckptd::test
