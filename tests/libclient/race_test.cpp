// The client's capture against the daemon's writer, on real threads and with nothing to order them but the
// ring.

#include <algorithm>

#include "ckptd/checkpointer.hpp"
#include "common/os/system.hpp"
#include "daemon/core/commit/ring_chunks.hpp"
#include "libclient/capture/feeder.hpp"
#include "libclient/session/admin.hpp"
#include "libclient/session/pool.hpp"
#include "libclient/session/slot_loan.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {

// In one process, where a thread sanitizer can follow both sides.
TEST_CASE("A held or owed snapshot is never taken by a racing trainer", "[slot]") {
  constexpr std::size_t kWords = kBlockBytes / sizeof(std::uint64_t);
  const auto words_of = [](const Slot& slot) {
    return std::span(reinterpret_cast<std::uint64_t*>(slot.payload().data()), kWords);
  };
  const std::vector slots{Slot::create(0, kBlockBytes), Slot::create(0, kBlockBytes)};

  const std::jthread trainer([&](const std::stop_token& stop) {
    for (std::uint64_t sequence = 1; !stop.stop_requested(); std::this_thread::yield()) {
      const auto loan = SlotLoan::try_acquire(slots, kBlockBytes);
      if (!loan) continue;
      std::ranges::fill(words_of(loan->slot()), sequence);
      loan->publish({.phase = Phase::ready, .sequence = sequence++});
    }
  });

  int torn = 0;
  for (int reads = 0; reads < 500; std::this_thread::yield()) {
    // The oldest is the one that the trainer wants next.
    const auto snapshots = ready_slots(slots);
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

namespace {

RingView make_ring(std::size_t slots, std::size_t segments, std::uint64_t segment_bytes) {
  std::vector<Fd> fds;
  for (std::size_t i = 0; i < slots; ++i) fds.push_back(duplicate(Slot::create(0, 64 * kKiB)->memory().fd()));
  for (std::size_t i = 0; i < segments; ++i)
    fds.push_back(duplicate(Segment::create(0, segment_bytes)->memory().fd()));
  RingView ring;
  ring.map(std::move(fds));
  return ring;
}

}  // namespace

TEST_CASE("A chunk that a held snapshot shares is never overwritten by a racing trainer", "[slot]") {
  constexpr std::size_t kChunks = 12;
  const RingView ring = make_ring(3, 4, 10 * kBlockBytes);
  // All bytes of a chunk are the first of its hash.
  const std::jthread trainer([&](const std::stop_token& stop) {
    Random random(1);
    Pool pool;
    ChunkTable last{.refs = std::vector<ChunkRef>(kChunks)};
    for (std::uint64_t sequence = 1; !stop.stop_requested(); std::this_thread::yield()) {
      const auto loan = SlotLoan::try_acquire(ring.slots, 0);
      ChunkTable next = last;
      std::vector<std::size_t> changed;
      for (std::size_t i = 0; i < kChunks; ++i) {
        if (sequence > 1 && random() % 4 != 0) continue;
        next.refs[i] = {.size_bytes = static_cast<std::uint32_t>(1 + random() % kBlockBytes)};
        next.refs[i].set_facts({{static_cast<char>(random())}});
        changed.push_back(i);
      }
      if (!loan || pool.allocate(ring, next).missing_bytes > 0) continue;
      for (const std::size_t i : changed)
        std::ranges::fill(next.bytes_of(i), static_cast<std::byte>(next.refs[i].hash[0]));
      loan->slot().describe({}, "", next);
      loan->publish({.phase = Phase::ready, .sequence = sequence++});
      last = next;
    }
  });

  int torn = 0;
  for (int reads = 0; reads < 500; std::this_thread::yield()) {
    const auto snapshots = ready_slots(ring.slots);
    if (snapshots.empty()) continue;
    const auto& [slot, seen] = snapshots[0];
    if (!slot->update(
            [sequence = seen.sequence](SlotState& state) { return state.held = state.holds(sequence); }))
      continue;
    const ChunkTable table = slot->table(ring.segments);
    for (std::size_t i = 0; i < kChunks; ++i, std::this_thread::yield()) {
      const auto count = std::ranges::count(table.bytes_of(i), static_cast<std::byte>(table.refs[i].hash[0]));
      if (count != table.refs[i].size_bytes) ++torn;
    }
    slot->update([](SlotState& state) { return std::exchange(state.held, false); });
    ++reads;
  }
  CHECK(torn == 0);
}

TEST_CASE("Threads that read a stream in any order get the right bytes", "[slot]") {
  const std::size_t cells = GENERATE(1, 2, 5);
  Random random(cells);
  List tensors;
  for (const std::int64_t size : {3 * kMiB + 1, 5UL, 700 * kKiB, 700 * kKiB, 0UL, 9 * kKiB, 4 * kMiB})
    tensors.emplace_back(random_tensor(random, DType::uint8, {size}));
  const Value state = tensors;
  const SlotLayout layout = lay_out(flatten(state), {}, {}, nullptr);
  const RingView ring = make_ring(1, 1, cells * kChunkBytes);
  Snapshot snapshot{
      {}, layout.description, {.refs = std::vector<ChunkRef>(cells, {.size_bytes = kChunkBytes})}};
  REQUIRE(Pool().allocate(ring, snapshot.chunks).missing_bytes == 0);
  const StreamedChunks source(snapshot, ring.slots[0]->window(), sleep_seconds, 600);

  std::atomic<int> wrong = 0;
  {
    Feeder feeder(*ring.slots[0], layout, snapshot.chunks, 1);
    const std::jthread trainer([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) feeder.answer_requests(), std::this_thread::yield();
    });
    run_parallel(3, [&](unsigned worker) {
      Random order(worker);
      std::vector<std::byte> buffer;
      for (int reads = 0; reads < 25; ++reads) {
        const ChunkPlace& place = layout.places[order() % layout.places.size()];
        const auto expected =
            bytes_of(tensors[place.array].as_tensor()).subspan(place.offset, place.size_bytes);
        if (std::memcmp(source.read(place, buffer).data(), expected.data(), expected.size()) != 0) ++wrong;
      }
    });
  }
  CHECK(wrong == 0);
  std::vector<std::byte> buffer;
  const auto read_all = [&] {
    for (const ChunkPlace& place : layout.places) source.read(place, buffer);
  };
  CHECK_FAILS(read_all(), not_found, "stopped sending");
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
