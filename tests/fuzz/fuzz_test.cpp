// A quick, seeded slice of what scripts/fuzz does.

#include "tests/fuzz/targets.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

TEST_CASE("Every parser takes its seeds, and at worst refuses their mutants") {
  for (const auto& [name, target] : fuzz::targets()) {
    INFO(name);
    Random random(1);
    std::size_t refused = 0;
    for (const std::string& seed : target.seeds) {
      REQUIRE(target.accepts(seed));
      for (int i = 0; i < 1000; ++i) {
        std::string mutant = seed;
        for (std::size_t edits = 1 + random() % 3; edits > 0; --edits)
          mutant.replace(random() % mutant.size(), random() % 2, 1, static_cast<char>(random()));
        refused += target.accepts(mutant) ? 0 : 1;
      }
    }
    CHECK(refused > 0);
  }
}

}  // namespace
}  // namespace ckptd::test
