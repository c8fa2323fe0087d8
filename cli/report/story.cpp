#include "cli/report/story.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "common/os/system.hpp"
#include "common/state/description.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"
#include "store/format/shares.hpp"

namespace ckptd::cli::story {
namespace {

// Such as `attempts 1-3,7 have`.
std::string attempts_have(const std::vector<std::uint32_t>& numbers) {
  return numbers.size() == 1 ? cat("attempt ", numbers[0], " has")
                             : cat("attempts ", RankSet(numbers).text(), " have");
}

bool is_same_process(const Attempt& a, const Attempt& b) { return a.trainer.fields() == b.trainer.fields(); }

class Reader {
 public:
  explicit Reader(Disk& disk) : disk_(disk), is_one_node_(holds_shares(disk)) {}

  Story run() {
    RunFile file;
    tolerate([&] { file = RunFile::read(disk_).value_or(RunFile{}); });
    story_.id = file.id;
    story_.path = disk_.root();
    const History history = read_history_of_node(disk_);
    for (const auto& [id, fault] : history.damaged) faults_.push_back(fault);

    std::map<std::uint32_t, std::vector<const Record*>> records;
    for (const auto& [id, entry] : history.entries) records[id.attempt].push_back(&entry.record);
    for (const std::string& name : disk_.list(paths::kAttempts)) {
      if (const auto id = CheckpointId::parse(name + "-0")) records.try_emplace(id->attempt);
    }
    for (const auto& [number, own] : records) read_attempt(number, own);
    settle_endings(file);
    write_notes();
    return std::move(story_);
  }

 private:
  template <class Read>
  void tolerate(Read read) {
    try {
      read();
    } catch (const Error& error) {
      faults_.emplace_back(error.what());
    }
  }

  void read_attempt(std::uint32_t number, const std::vector<const Record*>& records) {
    AttemptStory& attempt = story_.attempts.emplace_back(AttemptStory{number});
    std::optional<Attempt>& lease = leases_.emplace_back();
    tolerate([&] { lease = Attempt::read(disk_, number); });
    if (lease) {
      attempt.world_size = lease->world_size;
      attempt.host = lease->trainer.host;
      attempt.began_at = lease->started;
      attempt.resumed = lease->parent;
      read_ending(attempt, *lease);
    }
    const bool has_details = read_journals(attempt, lease);
    if (!has_details) take_details_from(records, attempt);
    if (!records.empty()) attempt.world_size = records.back()->size_of_job();

    if (!lease) without_lease_.push_back(number);
    const bool has_all = has_details && (!lease || attempt.ranks.size() >= lease->world_size);
    if (attempt.has_journal() && !has_all) without_some_ranks_.push_back(number);
  }

  void read_ending(AttemptStory& attempt, const Attempt& first) {
    std::map<Attempt::State, std::vector<std::uint32_t>> ranks;
    for (std::uint32_t rank = 0; rank < first.world_size; ++rank) {
      tolerate([&] {
        const auto lease = rank == 0 ? first : Attempt::read(disk_, first.number, rank);
        if (!lease) return;
        ranks[lease->ended() ? lease->state : Attempt::State::live].push_back(rank);
        attempt.ended_at = std::max(attempt.ended_at.value_or(0), lease->renewed);
      });
    }
    // When a node is lost, the ranks on the others crash.
    const bool is_lost = ranks.contains(Attempt::State::live);
    attempt.failed_ranks = ranks[is_lost ? Attempt::State::live : Attempt::State::crashed];
    attempt.ending = is_lost ? Ending::lost : attempt.failed_ranks.empty() ? Ending::closed : Ending::crashed;
  }

  // Returns whether rank 0's was among them.
  bool read_journals(AttemptStory& attempt, const std::optional<Attempt>& lease) {
    constexpr std::string_view kLead = "journal-";
    std::set<std::uint32_t> ranks;
    tolerate([&] {
      for (const std::string& name : disk_.list(paths::attempt(attempt.number))) {
        const auto id =
            name.starts_with(kLead) ? CheckpointId::parse(name.substr(kLead.size()) + "-0") : std::nullopt;
        if (id) ranks.insert(id->attempt);
      }
    });
    // A node's own directory numbers its ranks from 0, and only their journals have the job's numbers.
    const auto failed_here =
        is_one_node_ ? std::exchange(attempt.failed_ranks, {}) : std::vector<std::uint32_t>{};
    bool has_details = false;
    for (const std::uint32_t rank : ranks) {
      std::optional<Journal> journal;
      tolerate([&] { journal = Journal::read(disk_, attempt.number, rank); });
      if (!journal || (lease && journal->nonce != lease->nonce)) continue;
      if (std::ranges::binary_search(failed_here, rank)) attempt.failed_ranks.push_back(journal->rank_in_job);
      if (journal->totals.first_step >= 0) add_rank(attempt, {journal->rank_in_job, journal->totals});
      if (rank != 0) continue;
      has_details = true;
      attempt.spans = std::move(journal->spans);
      attempt.events = std::move(journal->events);
      attempt.writes = std::move(journal->writes);
    }
    return has_details;
  }

  static void add_rank(AttemptStory& attempt, const RankStory& rank) {
    const StepTotals& totals = rank.totals;
    if (attempt.ranks.empty()) {
      attempt.began_at = totals.began_at;
      attempt.first_step = totals.first_step;
      if (totals.restored.attempt != 0) attempt.resumed = totals.restored;
    }
    attempt.last_step = std::max(attempt.last_step.value_or(0), totals.last_step);
    attempt.ended_at = std::max(attempt.ended_at.value_or(0), totals.last_step_at);
    attempt.ranks.push_back(rank);
  }

  static void take_details_from(const std::vector<const Record*>& records, AttemptStory& attempt) {
    for (const Record* record : records) {
      const std::int64_t step = record->id.step;
      const double time = std::isfinite(record->time) ? record->time : 0;
      ++attempt.writes.checkpoints;
      attempt.writes.raw_bytes += record->raw_bytes;
      attempt.writes.written_bytes += record->written_bytes;
      attempt.writes.commits.push_back({step, time});
      if (attempt.spans.empty() || attempt.spans.back().last_step < step)
        attempt.spans.push_back({step, time});
      if (const auto loss = metric_mean(record->metrics, "loss")) {
        attempt.spans.back().add(
            std::isfinite(*loss)
                ? StepSpan{.losses = 1, .loss_sum = *loss, .loss_min = *loss, .loss_max = *loss}
                : StepSpan{.nonfinite_losses = 1});
      }
      attempt.first_step = std::min(attempt.first_step.value_or(step), step);
      attempt.last_step = std::max(attempt.last_step.value_or(step), step);
      attempt.began_at = std::min(attempt.began_at.value_or(time), time);
      attempt.ended_at = std::max(attempt.ended_at.value_or(time), time);
    }
  }

  void settle_endings(const RunFile& file) {
    bool is_live = false;
    tolerate([&] { is_live = live_attempt(disk_, wall_seconds()).has_value(); });
    for (std::size_t index = 0; index < leases_.size(); ++index) {
      AttemptStory& attempt = story_.attempts[index];
      if (is_live && index + 1 == leases_.size()) {
        attempt.ending = Ending::running;
      } else if (file.finished_at && file.finished_at->attempt == attempt.number) {
        attempt.ending = Ending::finished;
      } else if (attempt.ending != Ending::crashed &&
                 (is_continued(index) || attempt.ending != Ending::lost)) {
        settle_orderly_ending(index);
      }
      if (attempt.ending != Ending::crashed && attempt.ending != Ending::lost) attempt.failed_ranks.clear();
    }
  }

  // Whether its trainer went on to the next attempt.
  [[nodiscard]] bool is_continued(std::size_t index) const {
    if (index + 1 == leases_.size()) return false;
    const auto& own = leases_[index];
    const auto& next = leases_[index + 1];
    return own && next && is_same_process(*own, *next);
  }

  void settle_orderly_ending(std::size_t index) {
    AttemptStory& attempt = story_.attempts[index];
    if (attempt.has_journal() && attempt.ranks[0].totals.rolled_back_to >= 0) {
      attempt.ending = Ending::rolled_back;
    } else if (is_continued(index)) {
      const AttemptStory& next = story_.attempts[index + 1];
      const auto next_step = next.resumed ? next.resumed->step : next.first_step;
      attempt.ending = next_step && next_step < attempt.last_step ? Ending::went_back : Ending::closed;
    }
  }

  void write_notes() {
    std::set<std::uint32_t> resumed;
    for (const AttemptStory& attempt : story_.attempts) {
      if (attempt.resumed) resumed.insert(attempt.resumed->attempt);
    }
    std::vector<std::uint32_t> without_journal;
    std::vector<std::uint32_t> empty;
    std::vector<std::uint32_t> lost;
    for (const AttemptStory& attempt : story_.attempts) {
      const bool has_trained = attempt.last_step || resumed.contains(attempt.number);
      if (!attempt.has_journal()) (has_trained ? without_journal : empty).push_back(attempt.number);
      if (attempt.has_journal() && attempt.ending == Ending::lost) lost.push_back(attempt.number);
    }
    note(without_journal,
         " no journal, as in a copy of a run, an import, or a run of an older ckptd. Only the checkpoints "
         "that are left are shown, and no lost steps, stalls, restarts or alarms are counted there");
    note(empty, " left no step, in a journal or in a checkpoint");
    note(without_lease_, " no readable attempt.json, so the ending is unknown");
    note(without_some_ranks_, " journals of only some ranks");
    note(lost, " lost a node or a daemon, so the last seconds before that may be missing");
    if (is_one_node_)
      story_.notes.emplace_back("this is one node's directory, so the ranks and the bytes are that node's");
    constexpr std::size_t kMostFaults = 10;
    for (std::size_t index = 0; index < std::min(faults_.size(), kMostFaults); ++index)
      story_.notes.push_back(shortened(faults_[index], 1000));
    if (faults_.size() > kMostFaults)
      story_.notes.push_back(cat(faults_.size() - kMostFaults, " more files could not be read"));
  }

  void note(const std::vector<std::uint32_t>& numbers, std::string_view what) {
    if (!numbers.empty()) story_.notes.push_back(cat(attempts_have(numbers), what));
  }

  Disk& disk_;
  bool is_one_node_;
  Story story_;
  std::vector<std::optional<Attempt>> leases_;  // rank 0's, for each of the story's attempts
  std::vector<std::uint32_t> without_lease_;
  std::vector<std::uint32_t> without_some_ranks_;
  std::vector<std::string> faults_;
};

}  // namespace

std::size_t AttemptStory::rollbacks() const {
  return std::ranges::count(events, Cause::none, &Journal::Event::cause);
}

std::uint64_t AttemptStory::most(std::uint64_t StepTotals::*count) const {
  std::uint64_t highest = 0;
  for (const RankStory& rank : ranks) highest = std::max(highest, rank.totals.*count);
  return highest;
}

double AttemptStory::longest_stall_s() const {
  double longest_s = 0;
  for (const RankStory& rank : ranks) longest_s = std::max(longest_s, rank.totals.longest_stall_s);
  return longest_s;
}

Story read_story(Disk& disk) {
  Story story = Reader(disk).run();
  add_figures(story);
  return story;
}

}  // namespace ckptd::cli::story
