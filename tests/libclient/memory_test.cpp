// What a ring holds: shared chunks, dealt replicas, one slot and streams, from the host and from a GPU.

#include <algorithm>

#include "ckptd/ckptd.h"
#include "common/os/limits.hpp"
#include "libclient/capture/decision.hpp"
#include "libclient/cuda/release.hpp"
#include "libclient/session/admin.hpp"
#include "libclient/session/pool_demand.hpp"
#include "tests/support/fake_cuda.hpp"
#include "tests/support/thread_ranks.hpp"

namespace ckptd::test {
namespace {

void ignore_warning(const std::string& /*text*/) {}

Value run_field(const char* name, std::int64_t rank = 0) {
  const Value status = admin::status().value();
  for (const Value& run : status.at("runs").as_list()) {
    if (run.at("rank").as_int() == rank) return run.at(name);
  }
  return {};
}

Tensor gpu_copy_of(const Tensor& host) {
  Tensor tensor = host;
  tensor.data = fake_cuda::allocate(0, bytes_of(host));
  tensor.memory = Memory::cuda;
  tensor.stream = fake_cuda::trainer_stream(0);
  return tensor;
}

struct SmallDaemon : Daemon {
  SmallDaemon() : Daemon("daemon.memory_budget = '8MiB'") {}
};

}  // namespace

TEST_CASE_METHOD(Daemon, "Each snapshot in the ring stays exact while a state changes at random", "[pool]") {
  const int slots = GENERATE(1, 2, 4);
  Random random(slots);
  Checkpointer checkpointer(run, {.config = cat("ring.slots = ", slots), .on_warning = ignore_warning});
  const auto new_tensor = [&] {
    const std::array<std::uint64_t, 3> most_bytes{5 * kKiB, 300 * kKiB, 3 * kMiB};
    return Tensor::zeros(DType::uint8, {static_cast<std::int64_t>(random() % most_bytes[random() % 3])});
  };
  Dict state;
  std::map<std::int64_t, std::string> saved;
  std::int64_t least_copied_share = 100;
  for (std::int64_t step = 1; step <= 40; ++step) {
    if (state.size() < 6 || random() % 8 == 0) state.emplace_back(cat("t", step), new_tensor());
    if (random() % 8 == 0) state.erase(state.begin() + static_cast<std::ptrdiff_t>(random() % state.size()));
    std::int64_t total = 1;
    for (const auto& [name, value] : state) {
      const auto bytes = bytes_of(value.as_tensor());
      total += std::ssize(bytes);
      if (bytes.empty()) continue;
      if (random() % 10 == 0) std::ranges::fill(bytes, static_cast<std::byte>(random()));
      if (random() % 4 == 0) bytes[random() % bytes.size()] ^= std::byte{1};
    }
    checkpointer.save(step, state, {.persist = slots == 1 || step % 7 == 0});
    saved[step] = dump(state);
    least_copied_share = std::min(least_copied_share, 100 * run_field("copied_bytes").as_int() / total);
    if (step % 10 != 0) continue;
    checkpointer.flush();
    REQUIRE(checkpointer.restore()->source == Source::memory);
    REQUIRE((dump(checkpointer.restore()->state) == saved[checkpointer.restore()->step]));
  }
  CHECK(least_copied_share < 50);
  for (const CheckpointInfo& info : checkpointer.history())
    CHECK((dump(load(run, {.step = info}).state) == saved[info.step]));
}

TEST_CASE("A pool shrinks after three small captures, and later if it keeps having to grow back", "[pool]") {
  constexpr std::uint64_t kState = 100 * kMiB;
  const protocol::Demand dense{1, kState, kState};
  const protocol::Demand sparse{1, kState, kMiB};
  const protocol::Grant large{3, 1, 3 * kState};
  PoolDemand demand;
  const auto captures_until_it_shrinks = [&] {
    demand.grow(dense, true);
    CHECK_FALSE(demand.review(dense, 2 * kState, large, 0));
    int captures = 1;
    while (!demand.review(sparse, kState, large, 0)) ++captures;
    return captures;
  };
  for (const int expected : {3, 3, 3, 6, 12}) CHECK(captures_until_it_shrinks() == expected);
}

TEST_CASE("A ring that is short of memory takes only the saves that it can see to the disk", "[pool]") {
  const protocol::ClientConfig config{.capture = protocol::CaptureMode::device};
  CHECK(decide_save(config, {.admission = Admission::skipped}).is_skipped);
  CHECK(decide_save(config, {.admission = Admission::written}).cause == Cause::timed);
  CHECK(decide_save(config, {.admission = Admission::skipped, .urge = Cause::replicas_differ}).cause ==
        Cause::replicas_differ);
  const auto streamed =
      decide_save(config, {.is_demanded = true, .admission = Admission::skipped, .streams = true});
  CHECK((streamed.cause == Cause::demanded && streamed.mode == protocol::CaptureMode::blocking));

  WriteAllowance allowance(0.01);
  CHECK(allowance.has_room(4, 1000));
  CHECK_FALSE(allowance.has_room(15, 1000));
  CHECK_FALSE(allowance.has_room(15, 1990));
  CHECK(allowance.has_room(15, 2010));
}

TEST_CASE_METHOD(Daemon, "A GPU's unchanged chunks are held once, and a queued kernel's write is seen",
                 "[cuda]") {
  fake_cuda::reset();
  Random random(1);
  const Tensor host = random_tensor(random, DType::uint8, {3 * kMiB + 5});
  const Tensor frozen = gpu_copy_of(host);
  Checkpointer checkpointer(run);
  for (int step = 1; step <= 4; ++step) checkpointer.save(step, frozen);
  CHECK(run_field("copied_bytes").as_int() == 0);
  CHECK(std::ranges::equal(bytes_of(checkpointer.restore()->state.as_tensor()), bytes_of(host)));

  fake_cuda::launch_fill(frozen.data, std::byte{7});
  checkpointer.save(5, frozen);
  CHECK(std::ranges::count(bytes_of(checkpointer.restore()->state.as_tensor()), std::byte{7}) ==
        host.shape[0]);
  CHECK(fake_cuda::counts().unpinned_copies == 0);
  checkpointer.close();
  CHECK(fake_cuda::counts().pinned_ranges == 0);
}

TEST_CASE_METHOD(Daemon, "Replicas on GPUs are dealt, and come back onto them from memory", "[cuda]") {
  fake_cuda::reset();
  Random random(1);
  const Tensor host = random_tensor(random, DType::uint8, {6 * kMiB});
  run_ranks(3, [&](const Options& options) {
    Checkpointer checkpointer(run, options);
    checkpointer.save(1, gpu_copy_of(host));
    Value into = gpu_copy_of(Tensor::zeros(DType::uint8, host.shape));
    const bool is_right = checkpointer.restore(into)->source == Source::memory &&
                          std::ranges::equal(fake_cuda::peek(into.as_tensor().data), bytes_of(host));
    if (!is_right || run_field("copied_bytes", *options.rank).as_int() != 2 << 20)
      fail(ErrorCode::mismatch, "rank ", *options.rank,
           " did not get its replica from its share and the others'");
  });
  cuda::wait_for_releases();
  CHECK((dump(load(run).state) == dump(host)));
}

TEST_CASE_METHOD(Daemon, "A step counts as skipped if a lent chunk changes before it is copied", "[pool]") {
  std::atomic<int> changed_step = 5;
  run_ranks(2, [&](Options options) {
    const Tensor replica = Tensor::zeros(DType::uint8, {4 * kMiB});
    bool is_armed = false;
    options.on_wait = [&] {  // rank 0 has its hashes by now, and waits for the other's
      if (!std::exchange(is_armed, false)) return;
      std::ranges::fill(bytes_of(replica), std::byte{9});
      ++changed_step;
    };
    options.config = "ring.slots = 2";
    Checkpointer checkpointer(run, options);
    for (int step = 1; step <= 7; ++step) {
      std::ranges::fill(bytes_of(replica), static_cast<std::byte>(step));
      if (step >= 6) checkpointer.should_checkpoint(step);  // so that the save has nothing else to wait for
      is_armed = step >= 6 && *options.rank == 0;
      while (*options.rank == 1 && changed_step < step) std::this_thread::yield();
      checkpointer.save(step, replica);
    }
    const auto restored = checkpointer.restore().value();
    if (restored.step != 5 || restored.source != Source::memory)
      fail(ErrorCode::mismatch, "the ring's floor is not step 5");
  });
}

TEST_CASE_METHOD(SmallDaemon, "A GPU's state streams through a window that is smaller than its tensors",
                 "[cuda]") {
  const std::string mode = GENERATE("blocking", "overlap", "device");
  fake_cuda::reset();
  Random random(1);
  const Tensor host = random_tensor(random, DType::uint8, {10 * kMiB});
  const auto every_other = [](Tensor tensor) {
    tensor.shape[0] /= 2;
    tensor.strides = {2};
    return tensor;
  };
  const Tensor on_gpu = gpu_copy_of(host);
  Checkpointer checkpointer(run, {.config = "ring.capture = '" + mode + "'", .on_warning = ignore_warning});
  const Value state = List{on_gpu, every_other(on_gpu)};
  CHECK(checkpointer.save(1, state, {.guarded = {on_gpu}}).skipped());
  checkpointer.save(2, state, {.persist = true, .guarded = {on_gpu}});
  CHECK(run_field("ring_bytes").as_int() <= 8 << 20);
  CHECK((dump(load(run).state) == dump(List{host, every_other(host)})));
  checkpointer.close();
  CHECK(fake_cuda::counts().own_allocations == 0);
}

TEST_CASE_METHOD(SmallDaemon, "A loan makes do with one slot, and cannot be streamed", "[loan]") {
  Checkpointer checkpointer(run, {.on_warning = ignore_warning});
  CHECK_FAILS(checkpointer.loan(16 * kMiB), out_of_memory, "memory_budget is 8.0 MiB");
  for (std::int64_t step = 1; step <= 3; ++step) {
    Loan loan = checkpointer.loan(5 * kMiB, true).value();
    const Tensor tensor = loan.tensor(DType::int64, {5 * kMiB / 8});
    std::ranges::fill(tensor.elements<std::int64_t>(), step);
    std::move(loan).publish(step, tensor);
    CHECK(checkpointer.restore()->state.as_tensor().elements<std::int64_t>().back() == step);
  }
  CHECK(run_field("ring_mode").as_string() == "one slot");
  checkpointer.save(4, Tensor::zeros(DType::uint8, {16 * kMiB}), {.persist = true});
  CHECK(load(run).step == 4);
}

TEST_CASE_METHOD(Daemon, "C reserves a ring, and guards tensors until a fence", "[c]") {
  std::vector<std::int64_t> numbers(kMiB, 1);
  const auto count = std::ssize(numbers);
  const ckptd_tensor tensor{sizeof tensor, "int64", 1, &count, nullptr, numbers.data()};
  const ckptd_options overlapping{.size = sizeof overlapping, .config = "ring.capture = 'overlap'"};
  ckptd_state* state = nullptr;
  ckptd_run* handle = nullptr;
  REQUIRE(ckptd_state_new(&state) == CKPTD_OK);
  REQUIRE(ckptd_state_set_tensor(state, "w", &tensor) == CKPTD_OK);
  REQUIRE(ckptd_state_mark_replicated(state, "w") == CKPTD_OK);
  REQUIRE(ckptd_open(run.c_str(), &overlapping, &handle) == CKPTD_OK);
  CHECK(ckptd_reserve(handle, state, 8 * kMiB) == CKPTD_OK);
  CHECK(admin::status()->at("memory_reserved").as_int() >= 48 << 20);

  const char* path = "absent";
  const ckptd_save_options options{.size = sizeof options, .guarded = &path, .guarded_count = 1};
  CHECK(ckptd_save(handle, 1, state, &options, nullptr) == CKPTD_NOT_FOUND);
  path = "w";
  CHECK(ckptd_save(handle, 1, state, &options, nullptr) == CKPTD_OK);
  CHECK(run_field("captures").as_int() == 0);
  CHECK(ckptd_fence(handle) == CKPTD_OK);
  CHECK(run_field("captures").as_int() == 1);
  std::ranges::fill(numbers, 2);
  CHECK(ckptd_close(handle) == CKPTD_OK);
  ckptd_state_free(state);
  CHECK(std::ranges::count(load(run).state.at("w").as_tensor().elements<std::int64_t>(), 1) == count);
  CHECK(ckptd_fence(nullptr) == CKPTD_INVALID_ARGUMENT);
}

}  // namespace ckptd::test
