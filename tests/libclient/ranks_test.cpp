// Ranks as threads, against the real daemon.

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "ckptd/checkpointer.hpp"
#include "ckptd/ckptd.h"
#include "common/state/boxes.hpp"
#include "store/format/manifest.hpp"
#include "tests/support/support.hpp"
#include "tests/support/thread_ranks.hpp"

namespace ckptd::test {
namespace {

void run_job(const std::filesystem::path& run, std::uint32_t size,
             const std::function<void(Checkpointer&, std::uint32_t)>& body, const std::string& config = "") {
  run_ranks(size, [&](Options options) {
    options.config = config;
    options.mesh = DeviceMesh{{"all"}, {size}};
    Checkpointer checkpointer(run, options);
    body(checkpointer, options.rank.value());
    checkpointer.close();
  });
}

void expect(bool condition, const std::string& what) {
  if (!condition) throw Error(ErrorCode::mismatch, what);
}

// Element by element, so that it shares no code with what it checks.
void for_each_element(const Tensor& part, const Tensor& whole,
                      const std::function<void(std::byte* in_part, std::byte* in_whole)>& visit) {
  const Shape part_strides = part.strides.empty() ? dense_strides(part.dtype, part.shape, {}) : part.strides;
  const Shape whole_strides = dense_strides(whole.dtype, whole.shape, {});
  const Box box = box_of(part);
  for (std::uint64_t element = 0; element < box.volume(); ++element) {
    auto* in_part = static_cast<std::byte*>(part.data);
    auto* in_whole = static_cast<std::byte*>(whole.data);
    for (std::size_t d = 0, rest = element; d < box.shape.size(); rest /= box.shape[d++]) {
      const auto index = static_cast<std::int64_t>(rest % box.shape[d]);
      in_part += index * part_strides[d];
      in_whole += (index + box.offset[d]) * whole_strides[d];
    }
    visit(in_part, in_whole);
  }
}

bool matches(const Tensor& part, const Tensor& whole) {
  bool same = true;
  for_each_element(part, whole, [&, size = dtype_size(whole.dtype)](std::byte* a, std::byte* b) {
    same = same && std::memcmp(a, b, size) == 0;
  });
  return same;
}

// Cuts anywhere, so that pieces are uneven and some are empty. Some ranks hold replicas.
std::vector<Box> random_layout(Random& random, const Shape& shape, std::uint32_t ranks) {
  std::vector<Box> boxes{{Shape(shape.size()), shape}};
  while (boxes.size() < ranks) {
    const std::size_t chosen = random() % boxes.size();
    boxes.push_back(boxes[chosen]);
    if (random() % 5 == 0) continue;
    const std::size_t d = random() % shape.size();
    const auto cut = static_cast<std::int64_t>(random() % (boxes[chosen].shape[d] + 1));
    boxes[chosen].shape[d] = cut;
    boxes.back().offset[d] += cut;
    boxes.back().shape[d] -= cut;
  }
  std::shuffle(boxes.begin(), boxes.end(), random);
  return boxes;
}

// One state for each rank. Each piece lies in memory in some order of its dimensions.
std::vector<Value> split(Random& random, const std::vector<Tensor>& wholes, std::uint32_t ranks,
                         bool filled) {
  std::vector<Value> states(ranks, List{});
  for (const Tensor& whole : wholes) {
    const auto boxes = random_layout(random, whole.shape, ranks);
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      Tensor part = shard(Tensor::zeros(whole.dtype, boxes[rank].shape), whole.shape, boxes[rank].offset);
      DimOrder order(whole.shape.size());
      std::iota(order.begin(), order.end(), 0);
      if (random() % 2 == 0) std::shuffle(order.begin(), order.end(), random);
      part.strides = dense_strides(part.dtype, part.shape, order);
      if (filled) {
        for_each_element(part, whole, [size = dtype_size(whole.dtype)](std::byte* to, std::byte* from) {
          std::memcpy(to, from, size);
        });
      }
      states[rank].as_list().emplace_back(std::move(part));
    }
  }
  return states;
}

std::vector<Tensor> random_wholes(Random& random, bool with_large) {
  constexpr std::array kDTypes{DType::uint8, DType::bfloat16, DType::float32, DType::complex128};
  std::vector<Tensor> wholes;
  for (int i = 0; i < 12; ++i) {
    Shape shape(1 + random() % 4);
    for (std::int64_t& size : shape) size = static_cast<std::int64_t>(random() % 8);
    wholes.push_back(random_tensor(random, kDTypes[random() % kDTypes.size()], shape));
  }
  if (with_large) wholes.push_back(random_tensor(random, DType::complex128, {67, 59, 61}));  // four chunks
  return wholes;
}

TEST_CASE("Any layout of ranks restores on any other") {
  const Daemon daemon;
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    INFO("seed " << seed);
    Random random(seed);
    const auto run = daemon.run / std::to_string(seed);
    const auto wholes = random_wholes(random, seed % 4 == 0);
    const auto saved = split(random, wholes, 1 + random() % 6, true);
    run_job(run, saved.size(),
            [&](Checkpointer& checkpointer, auto rank) { checkpointer.save(1, saved[rank]); });

    auto targets = split(random, wholes, 1 + random() % 6, false);
    run_job(run, targets.size(),
            [&](Checkpointer& checkpointer, auto rank) { checkpointer.restore(targets[rank]); });
    targets.push_back(load(run).state);
    for (const Value& state : targets) {
      for (std::size_t i = 0; i < wholes.size(); ++i)
        REQUIRE(matches(state.as_list()[i].as_tensor(), wholes[i]));
    }
  }
}

TEST_CASE("A rank reads only the chunks that overlap its box, and only its own manifest") {
  const Daemon daemon;
  Random random(1);
  constexpr std::int64_t kRow = kChunkBytes;
  const Tensor whole = random_tensor(random, DType::uint8, {6, kRow});
  const auto rows = [&whole](const Tensor& from, std::int64_t first, std::int64_t count) {
    return Value(Dict{{"w", view_of_box(from, {{first, 0}, {count, whole.shape[1]}})}});
  };
  run_job(
      daemon.run, 2,
      [&](Checkpointer& checkpointer, auto rank) { checkpointer.save(1, rows(whole, 3 * rank, 3)); },
      "storage.max_file_size = '1MiB'\nstorage.threads = 1");
  std::vector<std::filesystem::path> packs(std::filesystem::directory_iterator(daemon.run / "packs"), {});
  std::ranges::sort(packs);
  REQUIRE(packs.size() == 6);
  const Tensor out = Tensor::zeros(DType::uint8, whole.shape);

  SECTION("on another layout") {
    for (const int row : {0, 1, 4, 5}) std::filesystem::remove(packs[row]);
    Value into = rows(out, 2, 2);
    load(daemon.run, into, {.rank = 1, .world_size = 3});
    CHECK(matches(into.at("w").as_tensor(), whole));
    into = rows(out, 2, 3);
    CHECK_FAILS(load(daemon.run, into, {.rank = 1, .world_size = 3}), corrupt, "name an earlier step");
  }
  SECTION("on the same") {
    std::filesystem::remove(DistributedCheckpoint::open(daemon.run).directory / "rank-0.manifest");
    Value into = rows(out, 3, 3);
    load(daemon.run, into, {.rank = 1, .world_size = 2});
    CHECK(matches(into.at("w").as_tensor(), whole));
  }
}

TEST_CASE("The output of several ranks has their mesh, and gathers and shards their tensors") {
  const Daemon daemon;
  Random random(2);
  const Tensor whole = random_tensor(random, DType::bfloat16, {3, 10});
  run_job(daemon.run, 3, [&](Checkpointer& checkpointer, std::uint32_t rank) {
    const auto [first, count] = even_split(10, 3, rank);
    auto loan = checkpointer.loan(kMiB);
    const Tensor part = shard(loan->tensor(whole.dtype, {3, count}), whole.shape, {0, first});
    for_each_element(part, whole, [](std::byte* to, std::byte* from) { std::memcpy(to, from, 2); });
    std::move(*loan).publish(1, Dict{{"w", part}, {"position", per_rank(rank)}});
    const RunOutput output = checkpointer.finish();
    expect(output.mesh->axis_sizes == Shape{3} && output.state.at("position").as_int() == rank,
           "mesh or position");
    expect(dump(output.gather_fns.at("w")(output.state.at("w").as_tensor())) == dump(whole), "gather");
    const Tensor again = output.shard_fns.at("w")(whole);
    expect(again.offset == part.offset && again.shape == part.shape && matches(again, whole), "shard");
  });
  const auto checkpoint =
      DistributedCheckpoint::open(RunHistory(daemon.run).latest()->path / "metadata.json");
  CHECK((checkpoint.num_ranks == 3 && checkpoint.mesh->axis_names == std::vector<std::string>{"all"}));
  const auto& boxes = checkpoint.tensors.at("w").boxes;
  CHECK((boxes.at(0).shape == Shape{3, 4} && boxes.at(2).offset == Shape{0, 7} && boxes.at(2).rank == 2));
  CHECK(load(daemon.run, {.rank = 2}).state.at("position").as_int() == 2);
}

TEST_CASE("A per-rank mark survives assignment and a restore in place") {
  const Daemon daemon;
  Value state;
  state["weights"] = per_rank(Tensor::zeros(DType::float32, {2}));
  state["position"] = per_rank(3);
  Checkpointer checkpointer(daemon.run);
  checkpointer.save(1, state);
  checkpointer.restore(state);
  CHECK((state.at("weights").is_per_rank() && state.at("position").is_per_rank()));
}

TEST_CASE("Ranks in C save their boxes and their own values") {
  struct Communicator {
    AllReduceMax start;
    std::deque<std::function<bool()>> requests;
  };
  const Daemon daemon;
  Reductions reductions(2);
  std::array<int, 2> statuses{};
  const auto train = [&](std::uint32_t rank) {
    Communicator communicator{reductions.of(rank)};
    ckptd_options options{
        .size = sizeof(ckptd_options), .rank = rank, .world_size = 2, .context = &communicator};
    options.all_reduce_max = [](std::int64_t* values, std::size_t count, void* context) -> void* {
      auto& [start, requests] = *static_cast<Communicator*>(context);
      return &requests.emplace_back(start({values, count}));
    };
    options.is_done = [](void* request, void*) {
      return (*static_cast<std::function<bool()>*>(request))() ? 1 : 0;
    };
    std::int64_t element = 10 + rank;
    const std::int64_t one = 1, two = 2, offset = rank;
    const ckptd_tensor box{sizeof(ckptd_tensor), "int64", 1, &one, nullptr, &element, 0, &two, &offset};
    ckptd_state* state = nullptr;
    ckptd_run* run = nullptr;
    for (const int status :
         {ckptd_state_new(&state), ckptd_state_set_tensor(state, "w", &box),
          ckptd_state_set_int(state, "seed", 0), ckptd_state_mark_per_rank(state, "seed"),
          ckptd_state_set_int(state, "seed", 7), ckptd_open(daemon.run.c_str(), &options, &run),
          ckptd_save(run, 1, state, nullptr, nullptr), ckptd_close(run)}) {
      statuses[rank] |= status;
    }
    ckptd_state_free(state);
  };
  std::thread second(train, 1);
  train(0);
  second.join();
  REQUIRE(statuses == std::array{0, 0});
  const Value state = load(daemon.run).state;
  CHECK(std::ranges::equal(state.at("w").as_tensor().elements<std::int64_t>(), std::array{10, 11}));
  CHECK((state.find("seed") == nullptr && load(daemon.run, {.rank = 1}).state.at("seed").as_int() == 7));
}

}  // namespace
}  // namespace ckptd::test
