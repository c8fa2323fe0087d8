// The C++ API and the C ABI, against the real daemon.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ckptd/ckptd.h"
#include "ckptd/ckptd.hpp"
#include "common/os/limits.hpp"
#include "common/os/text.hpp"
#include "common/state/dtype.hpp"
#include "common/state/json.hpp"
#include "common/state/tree.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

using Strings = std::vector<std::string>;

Value make_state(std::uint64_t seed) {
  Random random(seed);
  return Dict{{"model", Dict{{"fc.weight", random_weights(random, 300'000)},
                             {"fc.bias", random_weights(random, 3)},
                             {"fc2.weight", random_weights(random, 5)}}},
              {"moments", List{random_weights(random, 7), random_weights(random, 9)}},
              {"epoch", seed}};
}

const Tensor& weight_of(const Value& state) { return state.at("model").at("fc.weight").as_tensor(); }

Options collecting(Strings& warnings) {
  return {.on_warning = [&warnings](const std::string& message) { warnings.push_back(message); }};
}

Value random_tree(Random& random, int depth) {
  switch (depth == 0 ? 2 + random() % 7 : random() % 4) {
    case 0: {
      List items;
      for (auto left = random() % 6; left > 0; --left) items.push_back(random_tree(random, depth - 1));
      return tagged(random() % 2 == 0 ? "tuple" : "", std::move(items));
    }
    case 1: {
      Dict entries;
      for (auto left = random() % 6; left > 0; --left) {
        const std::array<Value, 3> keys{left, cat("a/b.", left), List{left, "x"}};
        const Value& key = keys[random() % 3];
        entries.emplace_back(key, random_tree(random, depth - 1));
      }
      return entries;
    }
    case 2: {
      Shape shape(random() % 4);
      for (std::int64_t& size : shape) size = static_cast<std::int64_t>(random() % 6);
      Tensor tensor = random_tensor(random, static_cast<DType>(random() % kDTypeCount), shape);
      tensor.requires_grad = random() % 2 == 0;
      if (const auto width = static_cast<std::int64_t>(dtype_size(tensor.dtype)); shape.size() == 2)
        tensor.strides = {width, width * shape[0]};
      return tensor;
    }
    case 3:
      return random_bytes(random, random() % 3000);
    case 4:
      return static_cast<std::int64_t>(random());
    case 5:
      return std::bit_cast<double>(random());
    case 6:
      return std::string(as_text(random_bytes(random, random() % 20)));
    case 7:
      return random() % 2 == 0;
    default:
      return {};
  }
}

struct Counting : Trainer {
  explicit Counting(std::string name) : id(std::move(name)) {}
  [[nodiscard]] std::string run_id() const override { return id; }
  [[nodiscard]] Value settings() const override { return Dict{{"lr", rate}}; }
  void unload_model() override { ++unloads; }
  void train(const std::filesystem::path& directory, bool use_cache) override {
    Checkpointer checkpointer(
        directory, {.settings = settings(), .fresh = !use_cache, .on_warning = [](const std::string&) {}});
    const auto restored = use_cache ? checkpointer.restore() : std::nullopt;
    starts.push_back(restored ? restored->step : 0);
    checkpointer.save(1, make_state(1));
    if (finishes) checkpointer.finish(2, make_state(2));
  }

  std::string id;
  double rate = 0.1;
  bool finishes = true;
  int unloads = 0;
  std::vector<std::int64_t> starts;
};

struct CState {
  CState() { REQUIRE(ckptd_state_new(&state) == CKPTD_OK); }
  CState(const CState&) = delete;
  CState& operator=(const CState&) = delete;
  ~CState() { ckptd_state_free(state); }
  operator ckptd_state*() const { return state; }

  ckptd_state* state = nullptr;
};

}  // namespace

TEST_CASE_METHOD(Daemon, "A state comes back in place, from memory and from disk", "[api]") {
  const auto source = GENERATE(Source::memory, Source::disk);
  {
    Checkpointer checkpointer(run);
    REQUIRE_FALSE(checkpointer.restore());
    const Value state = make_state(1);
    checkpointer.save(7, state, {.metrics = {{"loss", 0.5}}, .metadata = Dict{{"note", "hi"}}});
    std::ranges::fill(bytes_of(weight_of(state)), std::byte{});  // the snapshot is a copy
  }
  if (source == Source::disk) restart();

  Checkpointer checkpointer(run);
  CHECK_FAILS(checkpointer.save(1, make_state(2)), invalid_argument, "Call `restore` first");
  Value into = make_state(2);
  const void* const memory = weight_of(into).data;
  const Restored restored = checkpointer.restore(into).value();
  CHECK(dump(into) == dump(make_state(1)));
  CHECK(weight_of(into).data == memory);
  CHECK(restored.source == source);
  CHECK(restored.step == 7);
  CHECK(restored.info.reason == "closing");
  CHECK(std::get<double>(restored.info.metrics.at("loss")) == 0.5);
  CHECK(restored.info.metadata.at("note").as_string() == "hi");
}

TEST_CASE_METHOD(Daemon, "Random trees come back as new trees", "[api]") {
  Random random(1);
  Checkpointer checkpointer(run);
  for (int step = 1; step <= 30; ++step) {
    CAPTURE(step);
    const Value state =
        List{random_tree(random, 4), random_tree(random, 2), random_tree(random, 1), random_tree(random, 0)};
    checkpointer.save(step, state).wait();
    REQUIRE(dump(checkpointer.restore().value().state) == dump(state));
    REQUIRE(dump(load(run).state) == dump(state));
  }
}

TEST_CASE_METHOD(Daemon, "Tied tensors are stored once and stay tied", "[api]") {
  const Tensor tied = Tensor::zeros(DType::float32, {100});
  Checkpointer checkpointer(run);
  CHECK(checkpointer.save(1, List{tied, tied}).wait().raw_bytes == 400);
  const List loaded = load(run).state.as_list();
  CHECK(loaded[0].as_tensor().data == loaded[1].as_tensor().data);
}

TEST_CASE_METHOD(Daemon, "Keys choose what is restored", "[api]") {
  const Value saved = make_state(1);
  Checkpointer checkpointer(run);
  checkpointer.save(1, saved).wait();

  Value expected = make_state(2);
  for (const char* name : {"fc.weight", "fc.bias"}) expected["model"][name] = saved.at("model").at(name);
  Value into = make_state(2);
  checkpointer.restore(into, {.keys = {"model/fc"}});
  CHECK(dump(into) == dump(expected));
  CHECK(dump(load(run, {.keys = {"moments"}}).state) == dump(Dict{{"moments", saved.at("moments")}}));
  CHECK_FAILS(load(run, {.keys = {"mode"}}), not_found, "mode");
}

TEST_CASE_METHOD(Daemon, "Every mismatch is listed before anything changes", "[api]") {
  Strings warnings;
  const Value saved = make_state(1);
  Checkpointer checkpointer(run, collecting(warnings));
  checkpointer.save(1, saved);

  Value into = make_state(2);
  into["model"]["fc.bias"] = Tensor::zeros(DType::float32, {4});
  into["model"]["fc2.weight"] = Tensor::zeros(DType::int32, {5});
  into["model"]["new"] = Tensor::zeros(DType::int32, {1});
  into["moments"].as_list().pop_back();
  const std::string before = dump(into);

  Strings differences;
  try {
    checkpointer.restore(into);
  } catch (const StateMismatch& mismatch) {
    differences = mismatch.differences();
  }
  CHECK(differences.size() == 4);
  for (const char* path : {"model/fc.bias", "model/fc2.weight", "model/new", "moments"})
    CHECK(contains(join(differences, "\n"), path));
  CHECK(dump(into) == before);

  Value expected = into;
  expected["model"]["fc.weight"] = weight_of(saved);
  expected["moments"] = List{saved.at("moments").as_list()[0]};
  expected["epoch"] = 1;
  CHECK(checkpointer.restore(into, {.strict = false}).value().differences == differences);
  CHECK(dump(into) == dump(expected));
  CHECK(warnings.size() == 1);
}

TEST_CASE_METHOD(Daemon, "History is ordered by attempt, and a restore can pick from it", "[api]") {
  Strings warnings;
  Checkpointer checkpointer(run, collecting(warnings));
  std::int64_t step = 0;
  for (const double loss : {3.0, 1.0, 2.0, std::nan("")})
    checkpointer.save(step += 100, make_state(1), {.metrics = {{"loss", loss}}}).wait();
  CHECK(checkpointer.restore().value().step == 400);
  CHECK(contains(join(warnings, "\n"), "unhealthy"));
  CHECK(checkpointer.restore({.step = Pick::healthy}).value().step == 300);
  CHECK(checkpointer.restore({.step = Pick::best}).value().step == 200);
  CHECK_FAILS(checkpointer.restore({.step = 250}), not_found, "that step");

  checkpointer.save(201, make_state(2)).wait();
  CHECK(checkpointer.latest().value().step == 201);
  CHECK(checkpointer.history().size() == 5);
}

TEST_CASE_METHOD(Daemon, "A state beyond a limit is refused by name, and the run goes on", "[api]") {
  Checkpointer checkpointer(run);
  Value deep = 1;
  for (std::size_t depth = 0; depth < limits::kDepth; ++depth) deep = List{deep, 0};
  CHECK_FAILS(checkpointer.save(1, Dict{{"deep", deep}}), invalid_argument, "levels deep");
  CHECK_FAILS(checkpointer.save(1, Dict{{std::string(limits::kKeyBytes + 1, 'k'), 1}}), invalid_argument,
              "key longer");
  CHECK_FAILS(checkpointer.save(1, List(limits::kTensors + 1, Tensor::view(nullptr, DType::int8, {0}))),
              invalid_argument, "tensors");
  CHECK_FAILS(checkpointer.save(1, Dict{{"hollow", Tensor::view(nullptr, DType::int8, {1})}}),
              invalid_argument, "hollow");
  CHECK_FAILS(checkpointer.save(-1, deep), invalid_argument, "negative");
  CHECK_FAILS(
      checkpointer.save(1, deep, {.metrics = {{"many", std::vector<double>(limits::kMetricValues + 1)}}}),
      invalid_argument, "metrics");
  CHECK_FAILS(checkpointer.loan(limits::kStateBytes / 2), out_of_memory, "");
  checkpointer.save(1, deep).wait();
  CHECK(dump(load(run).state) == dump(deep));
}

TEST_CASE_METHOD(Daemon, "A loan's tensors are published where they lie", "[api]") {
  constexpr std::int64_t kCount = 4 * kMiB;
  Checkpointer checkpointer(run);
  checkpointer.loan(kCount * sizeof(float), true)
      .value()
      .tensor(DType::int8, {1});  // handed back unpublished
  CHECK_FALSE(checkpointer.restore());

  Loan loan = checkpointer.loan(kCount * sizeof(float), true).value();
  CHECK_FAILS(checkpointer.save(1, 1), invalid_argument, "still under way");
  const Tensor lent = loan.tensor(DType::float32, {kCount});
  // With no room for a second such tensor, the slot cannot take a copy.
  CHECK_FAILS(loan.tensor(DType::float32, {kCount}), out_of_memory, "no room");
  lent.elements<float>().back() = 42;
  Random random(1);
  const Value state = Dict{{"copied", random_weights(random, 10)}, {"lent", lent}};
  const std::string expected = dump(state);
  std::move(loan).publish(3, state).wait();
  CHECK(dump(load(run).state) == expected);
}

TEST_CASE_METHOD(Daemon, "All six sections of CheckpointData come back", "[api]") {
  Random random(1);
  CheckpointData data;
  data.graph = Graph{"onnx", random_bytes(random, 5000), {"matmul", "relu"}, "model/program"};
  data.tensors = {{"model/fc.weight", random_weights(random, 6)}, {"ema/deep/w", random_weights(random, 2)}};
  data.optimizers["optimizer"] = {"Adam",
                                  0.01,
                                  12,
                                  {{"eps", 1e-8}},
                                  {{"fc.weight", {{"m", random_weights(random, 6)}}}},
                                  {Dict{{"lr", 0.5}}}};
  data.optimizers["stateless"] = {"SGD", 0.1, 3};
  data.generators["rng/data"] = {"pcg", UINT64_MAX, random_bytes(random, 16)};
  data.custom["loader"] = random_bytes(random, 2000);
  data.other["scheduler/milestones"] = List{10, 20};
  data.metadata = {.step = 12, .loss = 0.25, .model_description = "tiny", .user = {{"commit", "abc"}}};
  Checkpointer checkpointer(run);
  const CheckpointInfo info = data.save(checkpointer, true).wait();

  const CheckpointData back = CheckpointData::from(load(run));
  REQUIRE(back.graph);
  CHECK((back.graph->format == "onnx" && back.graph->bytes == data.graph->bytes &&
         back.graph->nodes == data.graph->nodes));
  CHECK(back.graph->path == "model/program");
  CHECK(back.tensors.size() == 2);
  CHECK(dump(back.tensors.at("ema/deep/w")) == dump(data.tensors.at("ema/deep/w")));
  const OptimizerState& optimizer = back.optimizers.at("optimizer");
  CHECK((optimizer.type == "Adam" && optimizer.learning_rate == 0.01 && optimizer.step_count == 12));
  CHECK(optimizer.hyper_parameters.at("eps").as_real() == 1e-8);
  CHECK(dump(optimizer.parameters.at(0).second.at("m")) ==
        dump(data.optimizers["optimizer"].parameters[0].second["m"]));
  CHECK(optimizer.further_groups.at(0).at("lr").as_real() == 0.5);
  CHECK(back.optimizers.at("stateless").step_count == 3);
  const GeneratorState& generator = back.generators.at("rng/data");
  CHECK((generator.type == "pcg" && generator.seed == UINT64_MAX &&
         generator.bytes == data.generators["rng/data"].bytes));
  CHECK((back.custom == data.custom));
  CHECK(dump(back.other.at("scheduler/milestones")) == dump(List{10, 20}));
  const CheckpointMetadata& metadata = back.metadata;
  CHECK((metadata.step == 12 && metadata.loss == 0.25 && metadata.model_description == "tiny" &&
         metadata.user == data.metadata.user));
  CHECK((metadata.time == info.time && metadata.checksum.size() == 32 && metadata.format_version == 2));

  for (const char* taken : {"", "model", "model/fc.weight", "optimizer/state"}) {
    data.custom = {{taken, {}}};
    CHECK_FAILS(data.tree(), invalid_argument, "two parts");
  }
}

TEST_CASE_METHOD(Daemon, "Finishing persists the final state and describes the run", "[api]") {
  const bool with_state = GENERATE(true, false);
  const Value state = make_state(2);
  Checkpointer checkpointer(run);
  CHECK_FAILS(checkpointer.finish(), invalid_argument, "nothing was saved");
  checkpointer.save(1, make_state(1), {.persist = true});
  if (!with_state) checkpointer.save(2, state);
  const RunOutput output = with_state ? checkpointer.finish(2, state) : checkpointer.finish();

  CHECK(dump(output.state) == dump(state));
  CHECK(dump(load(run).state) == dump(state));
  CHECK_FALSE(output.mesh);
  CHECK(output.history.history().size() == 2);
  CHECK(output.checkpoint_path == output.history.latest().value().path);
  CHECK(output.checkpoint_path == run / "checkpoints" / output.last_save_file_name);
  CHECK(output.gather_fns.size() == 5);
  CHECK(output.gather_fns.at("model/fc.weight")(weight_of(state)).data == weight_of(state).data);
  CHECK(output.shard_fns.at("moments/1")(weight_of(state)).data == weight_of(state).data);
  CHECK_FAILS(checkpointer.save(3, state), invalid_argument, "closed");
}

TEST_CASE("A collection keeps its ids in order, and refuses bad ones", "[collection]") {
  const auto trainer = [](const char* id) { return std::make_shared<Counting>(id); };
  const auto first = trainer("b");
  Collection collection("unused", {first});
  collection.merge(Suite{"suite", {trainer("b"), trainer("a")}}).merge(Collection("other", {trainer("a")}));
  CHECK_FAILS(collection.merge(Suite{"suite", {trainer("c"), trainer("a")}}), invalid_argument, "suite/a");
  CHECK_FAILS(collection.merge(trainer("")), invalid_argument, "empty");
  CHECK_FAILS(collection.merge(trainer("../up")), invalid_argument, "../up");
  CHECK_FAILS(collection.get_trainer("c"), not_found, "c");
  CHECK(collection.keys() == Strings{"b", "suite/b", "suite/a", "a"});
  CHECK(collection.get_trainer("b") == first);
  CHECK(collection.values().front() == first);
}

TEST_CASE_METHOD(Daemon, "A collection trains only what is unfinished or changed", "[collection]") {
  const auto a = std::make_shared<Counting>("a");
  const auto b = std::make_shared<Counting>("b");
  b->finishes = false;
  Collection collection(run, {a, b}, false);
  CHECK(collection.train() == Strings{"a", "b"});
  CHECK(a->unloads == 1);
  CHECK(Checkpointer(run / "a").restore().value().source == Source::disk);  // its ring was freed

  b->finishes = true;
  CHECK(collection.train() == Strings{"b"});
  CHECK(collection.train().empty());
  a->rate = 0.2;
  CHECK(collection.train() == Strings{"a"});
  CHECK(collection.train(false) == Strings{"a", "b"});
  CHECK(b->starts == std::vector<std::int64_t>{0, 1, 0});
}

TEST_CASE_METHOD(Daemon, "C saves a state and loads it into an empty one", "[c]") {
  std::array<std::int16_t, 6> values{1, 2, 3, 4, 5, 6};
  const Shape shape{3};
  const Shape strides{4};
  const ckptd_tensor odd{sizeof odd, "int16", 1, shape.data(), strides.data(), values.data(), 0};
  const CState state;
  REQUIRE(ckptd_state_set_tensor(state, "model/odd", &odd) == CKPTD_OK);
  REQUIRE(ckptd_state_set_string(state, "name", "tiny") == CKPTD_OK);
  REQUIRE(ckptd_state_set_real(state, "lr", 0.5) == CKPTD_OK);
  REQUIRE(ckptd_state_set_bytes(state, "raw", "a\0b", 3) == CKPTD_OK);

  ckptd_run* handle = nullptr;
  ckptd_snapshot* snapshot = nullptr;
  const ckptd_save_options options{sizeof options, R"({"loss": 0.5})", nullptr, 1};
  REQUIRE(ckptd_open(run.c_str(), nullptr, &handle) == CKPTD_OK);
  CHECK(ckptd_save(handle, 4, state, &options, &snapshot) == CKPTD_OK);
  CHECK(ckptd_snapshot_wait(snapshot, -1) == CKPTD_OK);
  ckptd_snapshot_free(snapshot);
  CHECK(ckptd_close(handle) == CKPTD_OK);

  const CState loaded;
  ckptd_restored restored{sizeof restored};
  REQUIRE(ckptd_load(run.c_str(), loaded, nullptr, &restored) == CKPTD_OK);
  CHECK((restored.found == 1 && restored.step == 4 && restored.from_memory == 0));
  ckptd_tensor tensor{sizeof tensor};
  REQUIRE(ckptd_state_get_tensor(loaded, "model/odd", &tensor) == CKPTD_OK);
  CHECK(static_cast<std::int16_t*>(tensor.data)[2] == 5);
  const char* name = "";
  double rate = 0;
  const void* raw = nullptr;
  std::size_t raw_size = 0;
  REQUIRE(ckptd_state_get_string(loaded, "name", &name) == CKPTD_OK);
  REQUIRE(ckptd_state_get_real(loaded, "lr", &rate) == CKPTD_OK);
  REQUIRE(ckptd_state_get_bytes(loaded, "raw", &raw, &raw_size) == CKPTD_OK);
  CHECK((std::string(name) == "tiny" && rate == 0.5 && raw_size == 3 && std::memcmp(raw, "a\0b", 3) == 0));
  Strings paths;
  ckptd_state_each(
      loaded, [](const char* path, void* out) { static_cast<Strings*>(out)->emplace_back(path); }, &paths);
  CHECK(paths == Strings{"model/odd", "name", "lr", "raw"});

  char* json = nullptr;
  REQUIRE(ckptd_history(run.c_str(), &json) == CKPTD_OK);
  CHECK(from_json(json).as_list().at(0).at("metrics").at("loss").as_real() == 0.5);
  std::free(json);
}

TEST_CASE_METHOD(Daemon, "C hears of a spike, rolls back and reads its figures", "[c]") {
  const CState state;
  ckptd_run* handle = nullptr;
  REQUIRE(ckptd_open(run.c_str(), nullptr, &handle) == CKPTD_OK);
  for (std::int64_t step = 1; step <= 20; ++step) {
    const ckptd_save_options options{sizeof options, step < 20 ? R"({"loss": 2})" : R"({"loss": 50})"};
    REQUIRE(ckptd_state_set_int(state, "step", step) == CKPTD_OK);
    REQUIRE(ckptd_flush(handle, -1) == CKPTD_OK);  // so that no save is skipped
    REQUIRE(ckptd_save(handle, step, state, &options, nullptr) == CKPTD_OK);
    CHECK(std::string(ckptd_last_alarms()) == (step < 20 ? "" : "loss_spike"));
  }
  ckptd_restored restored{sizeof restored};
  std::int64_t step = 0;
  REQUIRE(ckptd_rollback(handle, state, &restored) == CKPTD_OK);
  REQUIRE(ckptd_state_get_int(state, "step", &step) == CKPTD_OK);
  CHECK((restored.found == 1 && restored.step == 18 && step == 18));

  char* json = nullptr;
  REQUIRE(ckptd_stats(handle, &json) == CKPTD_OK);
  const Value stats = from_json(json);
  std::free(json);
  CHECK((stats.at("saves").as_real() == 20 && stats.at("rollbacks").as_real() == 1));
  CHECK(ckptd_close(handle) == CKPTD_OK);
}

TEST_CASE_METHOD(Daemon, "C gets a status and a message, never an exception", "[c]") {
  const auto says = [](ckptd_status got, ckptd_status expected, const char* text) {
    UNSCOPED_INFO(got << ": " << ckptd_last_error());
    return got == expected && contains(ckptd_last_error(), text);
  };
  const CState state;
  ckptd_run* handle = nullptr;
  std::int64_t number = 0;
  const ckptd_options unsized{};
  const ckptd_options misspelt{.size = sizeof misspelt, .config = "policy.evry = 1"};
  const ckptd_tensor unknown{sizeof unknown, "float31"};
  CHECK(says(ckptd_open(nullptr, nullptr, &handle), CKPTD_INVALID_ARGUMENT, "directory"));
  CHECK(says(ckptd_open(run.c_str(), &unsized, &handle), CKPTD_INVALID_ARGUMENT, "sizeof"));
  CHECK(says(ckptd_open(run.c_str(), &misspelt, &handle), CKPTD_INVALID_ARGUMENT, "policy.every"));
  CHECK(says(ckptd_save(nullptr, 1, state, nullptr, nullptr), CKPTD_INVALID_ARGUMENT, "run"));
  CHECK(says(ckptd_load((root / "none").c_str(), state, nullptr, nullptr), CKPTD_NOT_FOUND, "none"));
  CHECK(says(ckptd_state_get_int(state, "absent", &number), CKPTD_NOT_FOUND, "absent"));
  CHECK(says(ckptd_state_set_tensor(state, "w", &unknown), CKPTD_INVALID_ARGUMENT, "float31"));
  REQUIRE(ckptd_state_set_real(state, "lr", 0.5) == CKPTD_OK);
  CHECK(says(ckptd_state_get_int(state, "lr", &number), CKPTD_INVALID_ARGUMENT, "a float"));
  CHECK(says(ckptd_state_set_int(state, "lr/x", 1), CKPTD_INVALID_ARGUMENT, "in the way"));
  // A call that fails leaves no part of its path behind.
  std::string deep = "d";
  for (std::size_t depth = 0; depth < limits::kDepth; ++depth) deep += "/d";
  CHECK(says(ckptd_state_set_int(state, deep.c_str(), 1), CKPTD_INVALID_ARGUMENT, "levels deep"));
  CHECK(says(ckptd_state_get_int(state, "d", &number), CKPTD_NOT_FOUND, "nothing at"));

  // A caller from an older release has a shorter struct, and what lies behind it is not read.
  const ckptd_options older{.size = offsetof(ckptd_options, config), .config = "not TOML"};
  REQUIRE(ckptd_open(run.c_str(), &older, &handle) == CKPTD_OK);
  for (const char* metrics : {"{", "[1]", R"({"loss": "high"})", R"({"loss": {}})"}) {
    const ckptd_save_options options{sizeof options, metrics};
    CHECK(says(ckptd_save(handle, 1, state, &options, nullptr), CKPTD_INVALID_ARGUMENT, "metrics"));
  }
  CHECK(ckptd_save(handle, 1, state, nullptr, nullptr) == CKPTD_OK);
  REQUIRE(ckptd_state_set_int(state, "extra", 1) == CKPTD_OK);
  CHECK(says(ckptd_restore(handle, state, nullptr, nullptr), CKPTD_MISMATCH, "extra"));
  CHECK(ckptd_close(handle) == CKPTD_OK);
  CHECK(ckptd_close(nullptr) == CKPTD_OK);
}

}  // namespace ckptd::test
