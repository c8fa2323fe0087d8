#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "cli/cli.hpp"
#include "cli/report/views.hpp"

namespace ckptd::cli::story {
namespace {

constexpr const char* kUnknown = "-";

std::string describe_start(const AttemptStory& attempt) {
  if (!attempt.resumed) return attempt.has_journal() ? "nothing" : kUnknown;
  const std::string step = "step " + with_commas(attempt.resumed->step);
  const char* source = attempt.has_journal() ? source_name(attempt.ranks[0].totals) : nullptr;
  return source != nullptr ? cat(step, ", ", source) : step;
}

std::string describe_steps(const AttemptStory& attempt) {
  if (!attempt.first_step || !attempt.last_step) return kUnknown;
  const std::string last = with_commas(*attempt.last_step);
  return attempt.first_step == attempt.last_step ? last : cat(with_commas(*attempt.first_step), " to ", last);
}

}  // namespace

const char* ending_name(Ending ending) {
  constexpr std::array kNames{"running",   "finished", "closed", "rolled_back",
                              "went_back", "crashed",  "lost",   "unknown"};
  return kNames.at(static_cast<std::size_t>(ending));
}

const char* source_name(const StepTotals& totals) {
  constexpr std::array kNames{"memory", "disk", "remote", "peer"};
  return totals.restored.attempt != 0 ? kNames.at(totals.restored_from) : nullptr;
}

std::string describe_ending(const AttemptStory& attempt) {
  std::string text = attempt.ending == Ending::lost ? "lost its node or daemon" : ending_name(attempt.ending);
  std::ranges::replace(text, '_', ' ');
  const bool are_some = !attempt.failed_ranks.empty() && attempt.failed_ranks.size() < attempt.world_size;
  return are_some ? cat(text, " (", RankSet(attempt.failed_ranks).describe(), ')') : text;
}

std::string with_commas(std::uint64_t number) {
  std::string digits = cat(number);
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, ",");
  return digits;
}

std::string counted(std::uint64_t count, std::string_view noun, std::string_view plural_ending) {
  return cat(with_commas(count), ' ', noun, count == 1 ? "" : plural_ending);
}

std::string format_duration(double seconds) {
  if (seconds < 0.0005) return seconds > 0 ? "<1 ms" : "0 s";
  return seconds < 0.9995 ? cat(std::round(seconds * 1000), " ms") : format_seconds(seconds);
}

std::string format_share(double share) {
  if (share > 0 && share < 0.0005) return "<0.1%";
  if (share < 1 && share >= 0.9995) return ">99.9%";
  return cat(std::round(share * 1000) / 10, '%');
}

std::string describe_run(const Story& story) {
  if (story.attempts.empty()) return "no job has opened it";
  // Whoever opens a run only to read it makes an attempt too.
  const auto last = std::find_if(
      story.attempts.rbegin(), story.attempts.rend(),
      [](const AttemptStory& attempt) { return attempt.last_step || attempt.ending == Ending::running; });
  const std::string attempts = counted(story.attempts.size(), "attempt");
  if (last == story.attempts.rend() || !story.totals.last_step) return "no step so far, in " + attempts;
  return cat(last->ending == Ending::unknown ? "last seen" : describe_ending(*last), " at step ",
             with_commas(*story.totals.last_step), ", in ", attempts);
}

std::vector<Figure> headline_figures(const Story& story) {
  const Totals& totals = story.totals;
  std::vector<Figure> figures;
  const auto add = [&figures](const char* name, std::string value, auto... details) {
    figures.push_back({name, std::move(value), {std::move(details)...}});
  };
  if (const auto share = totals.useful_share())
    add("Useful time", format_share(*share), "of " + format_duration(totals.times.total_s()));
  if (totals.journals > 0) {
    add("Steps lost", with_commas(totals.steps_lost), "of " + with_commas(totals.steps),
        with_commas(totals.steps_redone) + " done again");
    add("Stalls", format_duration(totals.times.stall_s), "in " + counted(totals.saves, "save"),
        "longest " + format_duration(totals.longest_stall_s));
    if (totals.skips > 0) figures.back().details.push_back(counted(totals.skips, "save") + " skipped");
    add("Restarts", format_duration(totals.times.restart_s), counted(totals.crashes, "crash", "es"),
        counted(totals.rollbacks, "rollback"));
  }
  add("Written", format_bytes(totals.writes.written_bytes), counted(totals.writes.checkpoints, "checkpoint"),
      format_bytes(spared_bytes(totals.writes)) + " spared");
  return figures;
}

std::vector<TimePart> time_parts(const Times& times) {
  return {{"useful", "Steps that were kept", times.useful_s},
          {"lost", "Steps that were lost", times.lost_s},
          {"stall", "Stalls", times.stall_s},
          {"restart", "Restarts", times.restart_s}};
}

Table attempts_table(const Story& story) {
  Table rows{{"Attempt", "Began", "Resumed", "Steps", "Ending", "Lost", "Again", "Restart", "Stalls",
              "Written", "Spared"}};
  for (const AttemptStory& attempt : story.attempts) {
    const auto if_known = [&attempt](const std::string& text) {
      return attempt.has_journal() ? text : kUnknown;
    };
    rows.push_back({cat(attempt.number), attempt.began_at ? format_time(*attempt.began_at) : kUnknown,
                    describe_start(attempt), describe_steps(attempt), describe_ending(attempt),
                    if_known(with_commas(attempt.steps_lost)), if_known(with_commas(attempt.steps_redone)),
                    if_known(format_duration(attempt.times.restart_s)),
                    if_known(format_duration(attempt.times.stall_s)),
                    format_bytes(attempt.writes.written_bytes), format_bytes(spared_bytes(attempt.writes))});
  }
  return rows;
}

Table events_table(const Story& story) {
  Table rows{{"Attempt", "Time", "Step", "Event", "What happened"}};
  for (const AttemptStory& attempt : story.attempts) {
    bool follows_alarm = false;
    for (const auto& [step, time, cause, text] : attempt.events) {
      // A rollback's reason would repeat the row above.
      const std::size_t end = follows_alarm && cause == Cause::none ? text.find(", since ") : text.size();
      follows_alarm = cause != Cause::none;
      rows.push_back({cat(attempt.number), format_time(time), with_commas(step),
                      cause == Cause::none ? "rollback" : "alarm", shortened(text.substr(0, end), 400)});
    }
  }
  return rows;
}

Table ranks_table(const Story& story) {
  constexpr std::size_t kShown = 8;
  std::map<std::uint32_t, StepTotals> sums;
  for (const AttemptStory& attempt : story.attempts) {
    for (const auto& [rank, totals] : attempt.ranks) {
      StepTotals& sum = sums[rank];
      sum.saves += totals.saves;
      sum.skips += totals.skips;
      sum.stall_s += totals.stall_s;
      sum.restore_s += totals.restore_s;
      sum.longest_stall_s = std::max(sum.longest_stall_s, totals.longest_stall_s);
    }
  }
  Table rows{{"Rank", "Stalls", "Longest", "Restores", "Saves", "Skipped"}};
  if (sums.size() < 2) return rows;
  std::vector<std::pair<std::uint32_t, StepTotals>> ranks(sums.begin(), sums.end());
  std::ranges::stable_sort(ranks, std::greater(), [](const auto& rank) { return rank.second.stall_s; });
  for (const auto& [rank, sum] : std::span(ranks).first(std::min(ranks.size(), kShown))) {
    rows.push_back({cat(rank), format_duration(sum.stall_s), format_duration(sum.longest_stall_s),
                    format_duration(sum.restore_s), with_commas(sum.saves), with_commas(sum.skips)});
  }
  if (ranks.size() > kShown)
    rows.push_back({with_commas(ranks.size() - kShown) + " more",
                    "at most " + format_duration(ranks[kShown].second.stall_s)});
  return rows;
}

}  // namespace ckptd::cli::story
