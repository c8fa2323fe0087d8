// libFuzzer's entry points. scripts/fuzz runs them.

#include <cstdint>
#include <filesystem>
#include <fstream>

#include "common/os/text.hpp"
#include "tests/fuzz/targets.hpp"

namespace {

ckptd::fuzz::Target target;

}  // namespace

// The first argument is the corpus, whose name is the target's.
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** arguments) {
  const std::filesystem::path corpus = (*arguments)[1];
  target = ckptd::fuzz::targets().at(corpus.filename());
  std::filesystem::create_directories(corpus);
  for (std::size_t i = 0; i < target.seeds.size(); ++i)
    std::ofstream(corpus / ckptd::cat("seed-", i)) << target.seeds[i];
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static_cast<void>(target.accepts({reinterpret_cast<const char*>(data), size}));
  return 0;
}
