// What a C++ caller's tensors hold after a restore that met damage, or lost its checkpoint to a live job.

#include <algorithm>
#include <cstring>

#include "ckptd/ckptd.hpp"
#include "common/os/text.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

Value weights_of_step(std::uint64_t step, std::string_view keys) {
  Dict state{{"version", step}};
  for (const char key : keys) {
    Random random(step * 1000 + static_cast<std::uint64_t>(key));
    state.emplace_back(std::string(1, key), random_weights(random, 100'000));
  }
  return state;
}

bool holds_step(const Value& state, const char* key, std::uint64_t step) {
  const Tensor& tensor = state.at(key).as_tensor();
  return std::memcmp(tensor.data, weights_of_step(step, key).at(key).as_tensor().data, tensor.size_bytes()) ==
         0;
}

std::filesystem::path pack_of(const CheckpointInfo& info) {
  for (const auto& entry : std::filesystem::directory_iterator(info.path / "../../packs")) {
    if (entry.path().filename().string().starts_with(info.path.filename().string())) return entry.path();
  }
  return {};
}

void cut_end_off(const std::filesystem::path& pack) {
  std::filesystem::resize_file(pack, std::filesystem::file_size(pack) * 3 / 4);
}

TEST_CASE_METHOD(Daemon, "A check that refuses the older step finds the state unchanged", "[fallback]") {
  Checkpointer checkpointer(run);
  checkpointer.save(1, weights_of_step(1, "ab")).wait();
  cut_end_off(pack_of(checkpointer.save(2, weights_of_step(2, "ab")).wait()));
  Value state = weights_of_step(0, "ab");
  std::vector<std::int64_t> seen;
  const auto check = [&seen](const Value& tree) {
    seen.push_back(tree.at("version").as_int());
    if (seen.back() == 1) throw Error(ErrorCode::invalid_argument, "too old");
  };
  CHECK(thrown_by([&] { load(run, state, {.check = check}); }).message == "too old");
  CHECK(seen == std::vector<std::int64_t>{2, 1});
  CHECK((holds_step(state, "a", 0) && holds_step(state, "b", 0)));
}

TEST_CASE_METHOD(Daemon, "A checkpoint that a live job replaces during the read leaves no silent mixture",
                 "[fallback]") {
  const std::string next_keys = GENERATE("ab", "b");
  Checkpointer checkpointer(run, {.config = "retention.keep_last = 1"});
  checkpointer.save(1, weights_of_step(1, "ab")).wait();
  bool is_replaced = false;
  const auto replace = [&](const Value& /*tree*/) {
    if (std::exchange(is_replaced, true)) return;
    checkpointer.save(2, weights_of_step(2, next_keys)).wait();
    checkpointer.flush();
  };
  Value state = weights_of_step(0, "ab");
  const Thrown thrown = thrown_by([&] { load(run, state, {.strict = false, .check = replace}); });
  if (next_keys == "ab") {
    CHECK((!thrown.code && holds_step(state, "a", 2) && holds_step(state, "b", 2)));
  } else {
    CHECK(contains(thrown.message, "removed while it was read. Step 2 cannot take its place"));
    CHECK(contains(thrown.message, "may have been changed, and hold parts of step 1"));
  }
}

}  // namespace
}  // namespace ckptd::test
