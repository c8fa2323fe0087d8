#include <algorithm>

#include "cli/report/story.hpp"

namespace ckptd::cli::story {
namespace {

// `from` is at least -1.
std::int64_t steps_between(std::int64_t from, std::int64_t to) {
  if (to <= from) return 0;
  return to - std::max(from, to - INT64_MAX);
}

// The step before its first. An attempt may show ckptd only some of its steps.
std::int64_t start_of(const AttemptStory& attempt) {
  const std::int64_t before_first = attempt.first_step.value_or(0) - 1;
  return attempt.resumed ? std::min(attempt.resumed->step, before_first) : before_first;
}

// Follows the newest state back through the attempts that it came from.
void mark_kept_steps(std::vector<AttemptStory>& attempts) {
  CheckpointId wanted{UINT32_MAX, INT64_MAX};
  bool is_named = false;  // otherwise the steps alone say where it came from
  for (auto attempt = attempts.rbegin(); attempt != attempts.rend(); ++attempt) {
    if (attempt->number > wanted.attempt) continue;
    if (!attempt->last_step && !(is_named && attempt->number == wanted.attempt)) continue;
    attempt->kept_until_step = std::min(wanted.step, attempt->last_step.value_or(wanted.step));
    if (attempt->resumed && attempt->resumed->attempt < attempt->number) {
      // A job that started anew may have begun below the step that this one resumed.
      is_named = is_named || attempt->resumed->step <= wanted.step;
      wanted = {attempt->resumed->attempt, is_named ? attempt->resumed->step : wanted.step};
    } else {
      is_named = false;
      wanted = {attempt->number, std::min(wanted.step, start_of(*attempt))};
    }
  }
}

void count_steps(std::vector<AttemptStory>& attempts) {
  std::int64_t highest_step = -1;
  for (AttemptStory& attempt : attempts) {
    const std::int64_t start = start_of(attempt);
    const std::int64_t last = attempt.last_step.value_or(-1);
    if (attempt.has_journal()) {
      attempt.steps = steps_between(start, last);
      attempt.steps_lost = steps_between(std::max(start, attempt.kept_until_step), last);
      attempt.steps_redone = steps_between(start, std::min(last, highest_step));
    }
    highest_step = std::max(highest_step, last);
  }
}

// When one attempt trained. Ranks wait for each other, so the job stalls as long as its worst rank.
class Training {
 public:
  explicit Training(const AttemptStory& attempt)
      : attempt_(attempt),
        first_(attempt.ranks[0].totals),
        worst_(std::ranges::max_element(attempt.ranks, {}, [](auto& rank) {
                 return rank.totals.stall_s;
               })->totals) {
    for (const RankStory& rank : attempt.ranks)
      last_step_at_ = std::max(last_step_at_, rank.totals.last_step_at);
    // Nothing says when the first step began, so it is taken to have lasted as long as the others.
    began_at_ = std::min(first_.began_at + first_.restore_s, first_.first_step_at);
    if (const auto later = static_cast<double>(steps_between(first_.first_step, first_.last_step));
        later > 0) {
      const double step_s =
          std::max(first_.last_step_at - first_.first_step_at - inner_stall_s(), 0.0) / later;
      const auto steps = static_cast<double>(steps_between(start_of(attempt), first_.first_step));
      began_at_ = std::max(began_at_, first_.first_step_at - steps * step_s);
    }
  }

  [[nodiscard]] double began_at() const { return began_at_; }
  // With its last save.
  [[nodiscard]] double ended_at() const { return last_step_at_ + stall_s() - inner_stall_s(); }
  [[nodiscard]] double stall_s() const { return worst_.stall_s; }
  [[nodiscard]] double steps_s() const { return std::max(last_step_at_ - began_at_ - inner_stall_s(), 0.0); }

  // The stalls are taken to be spread evenly over the time.
  [[nodiscard]] double kept_share() const {
    if (attempt_.steps_lost == 0) return 1;
    if (attempt_.steps_lost == attempt_.steps || last_step_at_ <= began_at_) return 0;
    return std::clamp((time_of(attempt_.kept_until_step) - began_at_) / (last_step_at_ - began_at_), 0.0,
                      1.0);
  }

 private:
  [[nodiscard]] double inner_stall_s() const { return std::min(worst_.stall_before_last_step_s, stall_s()); }

  [[nodiscard]] double time_of(std::int64_t step) const {
    StepSpan before{start_of(attempt_), began_at_};
    StepSpan after{attempt_.last_step.value_or(step), last_step_at_};
    const auto span = std::ranges::lower_bound(attempt_.spans, step, {}, &StepSpan::last_step);
    if (span != attempt_.spans.begin()) before = *std::prev(span);
    if (span != attempt_.spans.end()) after = *span;
    const auto all =
        static_cast<double>(std::max<std::int64_t>(steps_between(before.last_step, after.last_step), 1));
    const auto done = static_cast<double>(steps_between(before.last_step, step));
    return before.last_step_at + (after.last_step_at - before.last_step_at) * done / all;
  }

  const AttemptStory& attempt_;
  const StepTotals& first_;
  const StepTotals& worst_;
  double began_at_ = 0;
  double last_step_at_ = 0;
};

void divide_time(std::vector<AttemptStory>& attempts) {
  const AttemptStory* previous = nullptr;  // the last one that trained
  for (AttemptStory& attempt : attempts) {
    if (attempt.has_journal()) {
      const Training training(attempt);
      Times& times = attempt.times;
      times.stall_s = training.stall_s();
      times.useful_s = training.steps_s() * training.kept_share();
      times.lost_s = training.steps_s() - times.useful_s;
      double since = previous != nullptr ? attempt.ranks[0].totals.began_at : training.began_at();
      if (previous != nullptr && previous->has_journal()) {
        const double left_at = Training(*previous).ended_at();
        const bool was_stopped = previous->ending == Ending::closed || previous->ending == Ending::finished;
        times.stopped_s = was_stopped ? std::max(since - left_at, 0.0) : 0;
        since = left_at + times.stopped_s;
      }
      times.restart_s = std::max(training.began_at() - since, 0.0);
    }
    if (attempt.last_step) previous = &attempt;
  }
}

void add_to(Totals& totals, const AttemptStory& attempt) {
  totals.journals += attempt.has_journal() ? 1 : 0;
  totals.crashes += attempt.ending == Ending::crashed || attempt.ending == Ending::lost ? 1 : 0;
  totals.rollbacks += attempt.rollbacks();
  totals.alarms += attempt.most(&StepTotals::alarms);
  totals.saves += attempt.most(&StepTotals::saves);
  totals.skips += attempt.most(&StepTotals::skips);
  totals.steps += attempt.steps;
  totals.steps_lost += attempt.steps_lost;
  totals.steps_redone += attempt.steps_redone;
  for (const auto part :
       {&Times::useful_s, &Times::lost_s, &Times::stall_s, &Times::restart_s, &Times::stopped_s})
    totals.times.*part += attempt.times.*part;
  totals.longest_stall_s = std::max(totals.longest_stall_s, attempt.longest_stall_s());
  totals.writes.checkpoints += attempt.writes.checkpoints;
  totals.writes.raw_bytes += attempt.writes.raw_bytes;
  totals.writes.written_bytes += attempt.writes.written_bytes;
  totals.writes.write_s += attempt.writes.write_s;
  if (attempt.last_step) totals.last_step = attempt.last_step;
}

}  // namespace

void add_figures(Story& story) {
  mark_kept_steps(story.attempts);
  count_steps(story.attempts);
  divide_time(story.attempts);
  for (const AttemptStory& attempt : story.attempts) add_to(story.totals, attempt);
}

}  // namespace ckptd::cli::story
