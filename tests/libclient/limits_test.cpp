// What the C and C++ interfaces refuse at the door.

#include "common/os/limits.hpp"
#include "ckptd/checkpointer.hpp"
#include "ckptd/ckptd.h"
#include "common/state/json.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {

TEST_CASE("JSON is refused one byte past its limit, and keeps its keys' order", "[limits]") {
  const std::string longest(limits::kJsonBytes - 2, 'x');
  CHECK(bounded_json(longest, "metadata").size() == limits::kJsonBytes);
  CHECK_FAILS(bounded_json(longest + 'x', "metadata"), invalid_argument, "256.0 KiB");
  // The bytes, which JSON cannot hold, are never reached.
  CHECK_FAILS(bounded_json(List{longest, longest, Bytes()}, "metadata"), invalid_argument, "256.0 KiB");
  CHECK(to_json(Dict{{"b", 1}, {1, 2}, {"a", 3}, {"1", 4}}) == R"({"b":1,"1":4,"a":3})");
}

TEST_CASE_METHOD(Daemon, "C refuses oversized JSON without parsing it", "[limits]") {
  const std::string not_json(16 * limits::kJsonBytes, '?');
  ckptd_run* handle = nullptr;
  REQUIRE(ckptd_open(run.c_str(), nullptr, &handle) == CKPTD_OK);
  int answer = 0;
  CHECK(ckptd_should_checkpoint(handle, 1, not_json.c_str(), &answer) == CKPTD_INVALID_ARGUMENT);
  CHECK(contains(ckptd_last_error(), "beyond the limit"));
  CHECK(ckptd_close(handle) == CKPTD_OK);
}

TEST_CASE_METHOD(Daemon, "C and C++ refuse a checkpoint's directory as a run", "[limits]") {
  Checkpointer checkpointer(run);
  const std::filesystem::path path = checkpointer.save(1, Dict{{"n", 1}}).wait().path;
  CHECK_FAILS(Checkpointer(path), invalid_argument, "a checkpoint of the run");
  CHECK_FAILS(load(path), invalid_argument, "a checkpoint of the run");
  CHECK_FAILS(RunHistory(path), invalid_argument, "a checkpoint of the run");
  ckptd_run* handle = nullptr;
  CHECK(ckptd_open(path.c_str(), nullptr, &handle) == CKPTD_INVALID_ARGUMENT);
  CHECK(!std::filesystem::exists(path / "run.json"));
  CHECK_FAILS(Checkpointer(root / "other", {.run_id = std::string(limits::kMessageBytes, 'x')}),
              invalid_argument, "id is longer");
  CHECK(!std::filesystem::exists(root / "other"));
}

}  // namespace ckptd::test
