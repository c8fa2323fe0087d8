// The client's capture against the daemon's writer, on real threads and with nothing to order them but the
// ring.

#include <algorithm>

#include "ckptd/checkpointer.hpp"
#include "common/os/system.hpp"
#include "libclient/session/admin.hpp"
#include "libclient/session/slot_loan.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {

// In one process, where a thread sanitizer can follow both sides.
TEST_CASE("A held or owed snapshot is never taken by a racing trainer", "[slot]") {
  constexpr std::size_t kWords = kBlockBytes / sizeof(std::uint64_t);
  const auto words_of = [](const Slot& slot) {
    return std::span(reinterpret_cast<std::uint64_t*>(slot.payload().data()), kWords);
  };
  RingView ring;
  for (int i = 0; i < 2; ++i)
    ring.slots.push_back(ClientSlot::map(duplicate(Slot::create(0, kBlockBytes)->memory().fd())));

  const std::jthread trainer([&](const std::stop_token& stop) {
    for (std::uint64_t sequence = 1; !stop.stop_requested(); std::this_thread::yield()) {
      std::size_t taken = 0;
      const auto loan = SlotLoan::try_acquire(ring, kBlockBytes, taken);
      if (!loan) continue;
      std::ranges::fill(words_of(loan->slot()), sequence);
      loan->publish({.phase = Phase::ready, .sequence = sequence++});
    }
  });

  int torn = 0;
  for (int reads = 0; reads < 500; std::this_thread::yield()) {
    // The oldest is the one that the trainer wants next.
    const auto snapshots = ready_slots(ring.slots);
    if (snapshots.empty()) continue;
    Slot& slot = *snapshots[0].slot;
    const std::uint64_t sequence = snapshots[0].state.sequence;
    const auto hold = [sequence](SlotState& state) { return state.held = state.holds(sequence); };
    if (!(reads % 2 == 0 ? slot.update(hold) : slot.owe(sequence, Cause::timed))) continue;
    std::this_thread::yield();
    if (std::cmp_not_equal(std::ranges::count(words_of(slot), sequence), kWords)) ++torn;
    slot.update([](SlotState& state) {
      state.held = state.owed = false;
      return true;
    });
    ++reads;
  }
  CHECK(torn == 0);
}

TEST_CASE_METHOD(Daemon, "What the daemon writes while a trainer saves at full speed is of one step",
                 "[slot]") {
  const Tensor words = Tensor::zeros(DType::int64, {1 << 15});
  Checkpointer checkpointer(
      run, {.config = "ring.slots = 2\npolicy.every = 'off'", .on_warning = [](const std::string&) {}});
  checkpointer.save(0, words);
  const std::jthread trainer([&](const std::stop_token& stop) {
    for (std::int64_t step = 1; !stop.stop_requested(); ++step) {
      std::ranges::fill(words.elements<std::int64_t>(), step);
      checkpointer.save(step, words);
    }
  });
  for (int writes = 0; writes < 40; ++writes) {
    admin::persist(run);
    const Restored restored = load(run);
    REQUIRE(std::ranges::count(restored.state.as_tensor().elements<std::int64_t>(), restored.step) ==
            words.shape[0]);
  }
}

}  // namespace ckptd::test
