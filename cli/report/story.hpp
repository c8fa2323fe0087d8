#pragma once

// What `ckpt report` knows of a run. docs/report.md defines each figure. Times are seconds since the Unix
// epoch, and names that end in `_s` are durations.

#include <optional>
#include <string>
#include <vector>

#include "store/format/journal.hpp"

namespace ckptd::cli::story {

enum class Ending : std::uint8_t {
  running,
  finished,
  closed,
  rolled_back,
  went_back,
  crashed,
  lost,
  unknown
};

// The parts of a stretch of time. They do not overlap.
struct Times {
  double useful_s = 0;   // training steps that were kept
  double lost_s = 0;     // training steps that were abandoned
  double stall_s = 0;    // waiting for ckptd
  double restart_s = 0;  // from the last step before a crash or a rollback until training went on
  double stopped_s = 0;  // between an orderly end and the next start

  // The job was meant to be training for this long.
  [[nodiscard]] double total_s() const { return useful_s + lost_s + stall_s + restart_s; }
};

struct RankStory {
  std::uint32_t rank = 0;  // in the job
  StepTotals totals;
};

struct AttemptStory {
  // What the run's files say.
  std::uint32_t number = 0;
  Ending ending = Ending::unknown;
  std::vector<std::uint32_t> failed_ranks;  // that crashed, or whose daemon never recorded an end
  std::optional<std::uint32_t> world_size;
  std::string host;
  std::optional<double> began_at;
  std::optional<double> ended_at;  // or when it was last heard of
  std::optional<CheckpointId> resumed;
  std::optional<std::int64_t> first_step;
  std::optional<std::int64_t> last_step;
  std::vector<RankStory> ranks;  // whose journals were read, lowest first
  // Without rank 0's journal, these come from the checkpoints that are left.
  std::vector<StepSpan> spans;
  std::vector<Journal::Event> events;
  Journal::Writes writes;

  // What follows from all the attempts. An attempt without a journal has only the first.
  std::int64_t kept_until_step = -1;
  std::int64_t steps = 0;
  std::int64_t steps_lost = 0;
  std::int64_t steps_redone = 0;
  Times times;  // its restart and its stop are those before it

  [[nodiscard]] bool has_journal() const { return !ranks.empty(); }
  [[nodiscard]] std::size_t rollbacks() const;
  // Of the rank that had the most.
  [[nodiscard]] std::uint64_t most(std::uint64_t StepTotals::*count) const;
  [[nodiscard]] double longest_stall_s() const;
};

// Sums over the attempts. The steps and times are those of the attempts that have journals.
struct Totals {
  std::size_t journals = 0;
  std::size_t crashes = 0;  // with the losses of a node or a daemon
  std::size_t rollbacks = 0;
  std::uint64_t alarms = 0;
  std::uint64_t saves = 0;
  std::uint64_t skips = 0;
  std::uint64_t steps = 0;
  std::uint64_t steps_lost = 0;
  std::uint64_t steps_redone = 0;
  Times times;
  double longest_stall_s = 0;
  Journal::Writes writes;  // without the commits
  std::optional<std::int64_t> last_step;

  [[nodiscard]] std::optional<double> useful_share() const {
    return times.total_s() > 0 ? std::optional(times.useful_s / times.total_s()) : std::nullopt;
  }
};

struct Story {
  std::string id;
  std::string path;
  std::vector<AttemptStory> attempts;  // oldest first
  Totals totals;
  std::vector<std::string> notes;  // on what the report lacks
};

// What is damaged or missing goes into the notes.
Story read_story(Disk& disk);
// Fills in what follows from all the attempts, and the totals.
void add_figures(Story& story);

// What was not written, since it was unchanged, held by several ranks, or compressed away.
inline std::uint64_t spared_bytes(const Journal::Writes& writes) {
  return writes.raw_bytes - std::min(writes.raw_bytes, writes.written_bytes);
}

}  // namespace ckptd::cli::story
