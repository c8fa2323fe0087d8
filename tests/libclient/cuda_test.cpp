// Device memory, through the fake driver.

#include <algorithm>

#include "ckptd/checkpointer.hpp"
#include "common/os/system.hpp"
#include "common/state/tree.hpp"
#include "libclient/api/open.hpp"
#include "libclient/cuda/release.hpp"
#include "tests/support/fake_cuda.hpp"
#include "tests/support/support.hpp"
#include "tests/support/thread_ranks.hpp"

namespace ckptd::test {
namespace {

struct Gpu : Daemon {
  Gpu() { fake_cuda::reset(); }
  ~Gpu() {
    fake_cuda::end_collectives();
    cuda::postpone_releases(false);
    cuda::wait_for_releases();
  }
};

// Keeps background copies from ending while it lives.
struct Stall {
  Stall() { fake_cuda::switches().stall_other_threads = true; }
  ~Stall() { fake_cuda::switches().stall_other_threads = false; }
};

Options capturing(const std::string& mode) { return {.config = "ring.capture = '" + mode + "'"}; }

void eventually(const std::function<bool()>& condition) {
  for (int i = 0; i < 60'000 && !condition(); ++i) sleep_seconds(0.001);
  REQUIRE(condition());
}

Tensor on_device(int device, const Bytes& content) {
  Tensor tensor = Tensor::view(fake_cuda::allocate(device, content), DType::uint8, {std::ssize(content)});
  tensor.memory = Memory::cuda;
  tensor.device = "cuda:" + std::to_string(device);
  return tensor;
}

// As Python gives them.
Tensor on_stream(int device, const Bytes& content) {
  Tensor tensor = on_device(device, content);
  tensor.stream = fake_cuda::trainer_stream(device);
  return tensor;
}

Bytes host_bytes(const Value& value) {
  const auto bytes = bytes_of(value.as_tensor());
  return {bytes.begin(), bytes.end()};
}

}  // namespace

TEST_CASE_METHOD(Gpu, "Tensors on two devices come back in place, pinned or not", "[cuda]") {
  const bool refuse = GENERATE(false, true);
  const bool from_disk = GENERATE(false, true);
  fake_cuda::switches().refuse_pinning = refuse;
  Random random(1);
  const std::array contents{random_bytes(random, 5'000'001), random_bytes(random, 77)};
  Tensor empty = Tensor::view(nullptr, DType::float32, {0});
  empty.memory = Memory::cuda;

  Checkpointer checkpointer(run);
  checkpointer
      .save(1, List{on_device(0, contents[0]), on_device(1, contents[1]), empty, random_weights(random, 5)})
      .wait();
  CHECK((fake_cuda::counts().pinned_ranges == 0) == refuse);

  const std::array targets{on_device(1, Bytes(contents[0].size())), on_device(0, Bytes(contents[1].size()))};
  Value into = List{targets[0], targets[1], empty, random_weights(random, 5)};
  from_disk ? load(run, into) : checkpointer.restore(into).value();
  CHECK((fake_cuda::peek(targets[0].data) == contents[0]));
  CHECK((fake_cuda::peek(targets[1].data) == contents[1]));

  const Value on_host = load(run).state.as_list()[1];
  CHECK((host_bytes(on_host) == contents[1]));
  CHECK(on_host.as_tensor().device == "cuda:1");

  checkpointer.close();
  CHECK(fake_cuda::counts().pinned_ranges == 0);
  CHECK(fake_cuda::contexts_on_this_thread() == 0);
}

TEST_CASE_METHOD(Gpu, "Saves and restores wait for the kernels that are queued", "[cuda]") {
  const Tensor tensor = GENERATE(false, true) ? on_stream(1, Bytes(100)) : on_device(1, Bytes(100));
  Value state = List{tensor, 0};
  Checkpointer checkpointer(run);
  fake_cuda::launch_fill(tensor.data, std::byte{7});
  checkpointer.save(1, state);
  fake_cuda::launch_fill(tensor.data, std::byte{9});
  checkpointer.restore(state);
  CHECK((fake_cuda::peek(tensor.data) == Bytes(100, std::byte{7})));
}

TEST_CASE_METHOD(Gpu, "Device views with gaps are saved, and filled without harm to what lies between",
                 "[cuda]") {
  const auto views = [](const Tensor& whole) {
    List list;
    for (const auto& [start, stride] : {std::pair{0, 3}, std::pair{7, -3}}) {
      Tensor view = whole;
      view.data = static_cast<std::byte*>(whole.data) + start;
      view.shape = {3};
      view.strides = {stride};
      list.emplace_back(view);
    }
    return list;
  };
  Checkpointer checkpointer(run);
  checkpointer.save(1, views(on_device(0, to_bytes("abcdefghi"))));
  CHECK((host_bytes(checkpointer.restore().value().state.as_list()[1]) == to_bytes("heb")));

  const Tensor target = on_device(0, to_bytes("........."));
  Value into = views(target);
  checkpointer.restore(into);
  CHECK(std::string(as_text(fake_cuda::peek(target.data))) == "ab.de.gh.");
}

TEST_CASE_METHOD(Gpu, "A failed copy is an error that keeps the last snapshot", "[cuda]") {
  const Tensor tensor = on_device(0, Bytes(100));
  Checkpointer checkpointer(run);
  checkpointer.save(1, tensor);
  fake_cuda::switches().fail_copies = true;
  CHECK_FAILS(checkpointer.save(2, tensor), io, "a fake failure");
  CHECK(checkpointer.restore().value().step == 1);

  fake_cuda::switches().fail_copies = false;
  Tensor mislabelled = Tensor::zeros(DType::uint8, {1});
  mislabelled.memory = Memory::cuda;
  CHECK_FAILS(checkpointer.save(2, mislabelled), io, "device");
  CHECK(checkpointer.save(2, tensor).wait().step == 2);
  CHECK(fake_cuda::contexts_on_this_thread() == 0);
}

TEST_CASE_METHOD(Gpu, "Slots are pinned once, ahead of the first save, and copies go straight to them",
                 "[cuda]") {
  Value state = List{on_device(0, Bytes(3000, std::byte{1})), on_device(0, Bytes(70))};
  Checkpointer checkpointer(run);
  if (GENERATE(false, true)) {
    checkpointer.reserve(state);
  } else {
    CHECK(!checkpointer.restore(state));
  }
  eventually([] { return fake_cuda::counts().pinned_ranges >= 3; });
  for (int step = 1; step <= 5; ++step) checkpointer.save(step, state);
  CHECK(checkpointer.restore(state).value().source == Source::memory);
  CHECK(fake_cuda::counts().pin_calls == 0);
  CHECK(fake_cuda::counts().unpinned_copies == 0);
  CHECK(fake_cuda::counts().streams_and_events == 0);
}

TEST_CASE_METHOD(Gpu, "A background copy sees the step before it, and nothing of the next", "[cuda]") {
  const std::string mode = GENERATE("overlap", "device");
  const bool old_driver = GENERATE(false, true);
  fake_cuda::switches().old_driver = old_driver;
  const bool names_streams = GENERATE(false, true);
  const auto make = names_streams ? on_stream : on_device;
  const Tensor weights = make(0, Bytes(1000));
  const Tensor buffer = make(0, Bytes(10));
  const Tensor other_buffer = make(1, Bytes(10));
  const Tensor counter = Tensor::zeros(DType::uint8, {1});
  const auto change_loose = [&](std::byte value) {
    fake_cuda::launch_fill(buffer.data, value);
    fake_cuda::launch_fill(other_buffer.data, value);
    counter.elements<std::byte>()[0] = value;
  };
  Checkpointer checkpointer(run, capturing(mode));
  for (const std::byte value : {std::byte{1}, std::byte{2}}) {
    fake_cuda::launch_fill(weights.data, value);
    change_loose(value);
    {
      const Stall stall;
      const std::size_t waits = fake_cuda::counts().waits;
      checkpointer.save(static_cast<int>(value), List{weights, buffer, other_buffer, counter},
                        {.guarded = {weights}});
      CHECK((fake_cuda::counts().waits > waits) == (old_driver && !names_streams));
      change_loose(std::byte{9});
      if (mode == "device") fake_cuda::launch_fill(weights.data, std::byte{9});
      for (const int device : {0, 1}) fake_cuda::run_kernels(device);
    }
    checkpointer.fence();
    fake_cuda::launch_fill(weights.data, std::byte{9});
    fake_cuda::run_kernels(0);
    const List saved = checkpointer.restore().value().state.as_list();
    for (const Value& tensor : saved)
      CHECK((host_bytes(tensor) == Bytes(tensor.as_tensor().size_bytes(), value)));
  }
  CHECK(fake_cuda::counts().own_allocations == (mode == "device" ? 2 : 0));
  checkpointer.close();
  CHECK(fake_cuda::counts().own_allocations == 0);
  CHECK(fake_cuda::counts().streams_and_events == 0);
}

TEST_CASE_METHOD(Gpu, "A demanded snapshot reaches the disk without another call", "[cuda]") {
  const std::string mode = GENERATE("overlap", "device");
  const Tensor weights = on_device(0, Bytes(1000, std::byte{1}));
  Checkpointer checkpointer(run, capturing(mode));
  checkpointer.save(1, weights, {.persist = true, .guarded = {weights}});
  eventually([&] { return RunHistory(run).latest().has_value(); });
  CHECK((host_bytes(load(run).state) == Bytes(1000, std::byte{1})));
}

TEST_CASE_METHOD(Gpu, "Every call that needs the pending snapshot waits for it", "[cuda]") {
  const std::string mode = GENERATE("overlap", "device");
  const Tensor weights = on_device(0, Bytes(1000));
  Checkpointer checkpointer(run, capturing(mode));
  const auto save = [&](int step) { return checkpointer.save(step, weights, {.guarded = {weights}}); };
  CHECK(save(1).wait().step == 1);
  save(2);
  CHECK(!save(3).skipped());
  CHECK(checkpointer.restore().value().step == 3);
  save(4);
  CHECK(checkpointer.loan(10).has_value());
  save(5);
  checkpointer.close();
  CHECK(load(run).step == 5);
}

TEST_CASE_METHOD(Gpu, "A copy that fails in the background is thrown once, and the last snapshot stays",
                 "[cuda]") {
  const std::string mode = GENERATE("overlap", "device");
  const Tensor weights = on_device(0, Bytes(1000));
  Checkpointer checkpointer(run, capturing(mode));
  const auto save = [&](int step) { return checkpointer.save(step, weights, {.guarded = {weights}}); };
  save(1);
  checkpointer.fence();
  fake_cuda::switches().fail_downloads = true;
  const Save failed = save(2);
  CHECK_FAILS(checkpointer.fence(), io, "a fake failure");
  CHECK_FAILS(failed.wait(), not_found, "dropped");
  CHECK(checkpointer.restore().value().step == 1);
  save(3);
  CHECK_FAILS(checkpointer.close(), io, "a fake failure");
  CHECK(load(run).step == 1);
}

TEST_CASE_METHOD(Gpu, "Without spare device memory a save warns once and blocks", "[cuda]") {
  fake_cuda::switches().refuse_memory = true;
  const Tensor weights = on_device(0, Bytes(1000, std::byte{1}));
  Options options = capturing("device");
  std::vector<std::string> warnings;
  options.on_warning = [&warnings](const std::string& text) { warnings.push_back(text); };
  Checkpointer checkpointer(run, options);
  for (const int step : {1, 2}) checkpointer.save(step, weights);
  fake_cuda::launch_fill(weights.data, std::byte{9});
  fake_cuda::run_kernels(0);
  CHECK((host_bytes(checkpointer.restore().value().state) == Bytes(1000, std::byte{1})));
  REQUIRE(warnings.size() == 1);
  CHECK(warnings[0].find("no room") != std::string::npos);
}

TEST_CASE_METHOD(Gpu, "A pending receive on another stream holds up no save, restore or close", "[cuda]") {
  const std::string mode = GENERATE("blocking", "overlap", "device");
  const Tensor weights = on_stream(0, Bytes(1000));
  const Tensor larger = on_stream(0, Bytes(kMiB));
  fake_cuda::launch_collective(0, false);
  Checkpointer checkpointer(run, capturing(mode));
  checkpointer.save(1, weights, {.guarded = {weights}});
  fake_cuda::launch_fill(larger.data, std::byte{7});
  Value state = List{weights, larger};
  checkpointer.save(2, state, {.guarded = {weights}}).wait();  // its slots and buffers are replaced
  for (const bool from_disk : {false, true}) {
    fake_cuda::launch_fill(larger.data, std::byte{9});
    from_disk ? load(run, state) : checkpointer.restore(state).value();
    CHECK((fake_cuda::peek(larger.data) == Bytes(kMiB, std::byte{7})));
  }
  checkpointer.close();
  CHECK(fake_cuda::counts().deadlocks == 0);
  CHECK(fake_cuda::counts().pinned_ranges > 0);
  fake_cuda::end_collectives();
  eventually([] { return fake_cuda::counts().pinned_ranges + fake_cuda::counts().own_allocations == 0; });
}

TEST_CASE_METHOD(Gpu, "A save spoils no graph that is being recorded, and refuses its stream", "[cuda]") {
  const std::string mode = GENERATE("blocking", "overlap", "device");
  const Tensor weights = on_stream(0, Bytes(1000));
  Value state = List{weights, on_stream(0, Bytes(10))};
  Checkpointer checkpointer(run, capturing(mode));
  fake_cuda::begin_graph(0, false);
  checkpointer.save(1, state, {.guarded = {weights}});
  CHECK(checkpointer.restore(state).value().step == 1);
  CHECK(fake_cuda::end_graph(0));
  fake_cuda::begin_graph(0, true);
  CHECK_FAILS(checkpointer.save(2, state, {.guarded = {weights}}), invalid_argument,
              "recording a CUDA graph");
  CHECK(fake_cuda::end_graph(0));
}

TEST_CASE_METHOD(Gpu, "A save behind a collective that hangs times out, and its late copies harm no snapshot",
                 "[cuda]") {
  const std::string mode = GENERATE("blocking", "overlap", "device");
  const Tensor weights = on_stream(0, Bytes(1000, std::byte{1}));
  const Tensor buffer = on_stream(0, Bytes(10, std::byte{1}));
  const auto client = open_client(run, capturing(mode), {.job_timeout_s = 0.5});
  const auto save = [&](int step, const Value& state) {
    client->save(step, state, {.guarded = {weights}}, {});
    client->fence();
  };
  save(1, List{buffer, weights});
  fake_cuda::launch_collective(0, true);
  CHECK_FAILS(save(2, List{buffer, weights}), timeout, "the work queued on GPU 0");
  CHECK(client->restore(nullptr, {}).value().step == 1);

  const Tensor on_host = Tensor::zeros(DType::uint8, {10});
  save(3, on_host);
  fake_cuda::end_collectives();
  cuda::wait_for_releases();
  CHECK((host_bytes(client->restore(nullptr, {}).value().state) == Bytes(10)));
  client->close();
  CHECK(fake_cuda::counts().deadlocks == 0);
}

TEST_CASE_METHOD(Gpu, "A refused registration is warned of once", "[cuda]") {
  fake_cuda::switches().refuse_pinning = true;
  std::vector<std::string> warnings;
  Checkpointer checkpointer(
      run, {.on_warning = [&warnings](const std::string& text) { warnings.push_back(text); }});
  for (const int step : {1, 2, 3}) checkpointer.save(step, on_stream(0, Bytes(1000)));
  REQUIRE(warnings.size() == 1);
  CHECK(contains(warnings[0], "refused to register"));
}

TEST_CASE_METHOD(Gpu, "A rank that fails while its GPU hangs closes without a call that could block",
                 "[cuda]") {
  const Tensor weights = on_stream(0, Bytes(1000));
  run_ranks(2, [&](Options options) {
    const bool has_gpu = options.rank == 0U;
    if (has_gpu) fake_cuda::reset();
    options.config = "ring.capture = 'device'";
    const auto client = open_client(run, options);
    for (const int step : {1, 2}) {
      if (has_gpu && step == 2) fake_cuda::launch_collective(0, true);
      client->save(step, has_gpu ? Value(weights) : Value(0), {}, {});
      if (step == 1) client->fence();
    }
    client->close_quietly(Closing::abandon);
  });
  CHECK(fake_cuda::counts().deadlocks == 0);
  CHECK(load(run, {.rank = 0}).step == 1);
  fake_cuda::end_collectives();
  sleep_seconds(0.1);
  CHECK(fake_cuda::counts().own_allocations == 1);  // until the next run is opened
  Checkpointer(root / "next").close();
  eventually([] { return fake_cuda::counts().own_allocations == 0; });
}

TEST_CASE_METHOD(Gpu, "New tensors go to a rank's own device, whichever was recorded", "[cuda]") {
  const auto labelled = [](const std::string& device) {
    Tensor tensor = Tensor::zeros(DType::uint8, {4});
    tensor.device = device;
    return tensor;
  };
  run_ranks(2, [&](const Options& options) {
    const std::string own = cat("cuda:", *options.rank);
    Checkpointer(run, options).finish(1, Dict{{"weights", labelled(own)}, {"moments", labelled(own)}});
  });
  const auto device_of_moments = [&](Value* into, std::uint32_t world_size) {
    std::string asked;
    const RestoreOptions options{
        .allocate = [&](const Value& like) { return labelled(asked = like.as_tensor().device); },
        .rank = world_size - 1,
        .world_size = world_size};
    into != nullptr ? load(run, *into, options) : load(run, options);
    return asked;
  };
  for (const std::uint32_t world_size : {1, 2, 4}) {
    Value into = Dict{{"weights", labelled("cuda:3")}, {"moments", Value()}};
    CHECK(device_of_moments(&into, world_size) == "cuda:3");
    CHECK(device_of_moments(nullptr, world_size) == (world_size == 1 ? "cuda:0" : "cuda"));
  }
}

}  // namespace ckptd::test
