#include "store/format/journal.hpp"

#include <cmath>

#include "tests/support/support.hpp"

namespace ckptd {

TEST_CASE("A journal of a million steps stays small, and keeps the spike and every loss's weight",
          "[journal]") {
  const auto log = std::make_unique<StepLog>();
  constexpr std::int64_t kFirst = 500, kSteps = 1'000'000, kSpike = 123'456;
  Journal journal;
  for (std::int64_t step = kFirst; step < kFirst + kSteps; ++step) {
    log->add_step(step, static_cast<double>(step));
    log->add_loss(step, step == kSpike ? 90 : step == kSpike + 1 ? NAN : 2);
    if (step % 100 != 0) continue;
    log->add_event(step, 1, Cause::loss_spike, std::string(1000, 'x'));
    journal.writes.add({.written_bytes = 10, .commits = {{step, 1, Cause::scheduled}}});
  }
  journal.take_from(*log, true);
  const std::string bytes = journal.serialize();
  CHECK(bytes.size() < 64 << 10);

  const Journal read = Journal::parse(bytes, "journal");
  StepSpan all;
  for (const StepSpan& span : read.spans) all.add(span);
  CHECK(read.spans.size() > StepLog::kSpans / 2);
  CHECK(all.last_step == kFirst + kSteps - 1);
  CHECK(std::tuple(all.losses, all.nonfinite_losses) == std::tuple(kSteps - 1, 1));
  CHECK(std::tuple(all.loss_min, all.loss_max, all.loss_sum) == std::tuple(2, 90, 2 * (kSteps - 2) + 90));
  CHECK(read.events.size() == StepLog::kEvents);
  CHECK(read.events.back().step == kFirst + kSteps - 100);

  CHECK(std::tuple(read.writes.checkpoints, read.writes.written_bytes) == std::tuple(10'000, 100'000));
  const auto& commits = read.writes.commits;
  REQUIRE(commits.size() >= Journal::Writes::kCommits / 2);
  for (std::size_t i = 0; i < commits.size(); ++i)
    REQUIRE(commits[i].step == kFirst + 6400 * static_cast<std::int64_t>(i));
}

TEST_CASE("A log takes steps that leap to the end of their range", "[journal]") {
  const auto log = std::make_unique<StepLog>();
  for (const std::int64_t step : {std::int64_t{0}, std::int64_t{1}, INT64_MAX}) {
    log->add_step(step, 1);
    log->add_loss(step, 1);
  }
  Journal journal;
  journal.take_from(*log, true);
  REQUIRE(journal.spans.size() == 2);
  CHECK(std::tuple(journal.spans[0].losses, journal.spans[1].last_step) == std::tuple(2, INT64_MAX));
}

}  // namespace ckptd
