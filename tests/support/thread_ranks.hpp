#pragma once

#include <thread>

#include "ckptd/checkpointer.hpp"
#include "tests/support/reductions.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {

// Runs each rank on a thread. Catch2's checks are for one thread, so a rank says what is wrong by throwing.
inline void run_ranks(std::uint32_t size, const std::function<void(Options)>& body) {
  Reductions reductions(size);
  std::vector<Thrown> outcomes(size);
  std::vector<std::jthread> threads;
  for (std::uint32_t rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      outcomes[rank] = thrown_by([&] {
        body({.rank = rank,
              .world_size = size,
              .on_warning = [](const std::string&) {},
              .all_reduce_max = reductions.of(rank)});
      });
    });
  }
  threads.clear();
  for (const Thrown& outcome : outcomes) {
    INFO(outcome.message);
    REQUIRE(outcome.message.empty());
  }
}

}  // namespace ckptd::test
