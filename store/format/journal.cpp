#include "store/format/journal.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ckptd/checkpointer.hpp"
#include "common/os/limits.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr std::string_view kJournalMagic = "ckptdjnl";
constexpr std::size_t kJournalBytes = 64 * kKiB;

std::string journal_path(std::uint32_t attempt, std::uint32_t rank) {
  return cat(paths::attempt(attempt), "/journal-", rank);
}

bool are_times(std::initializer_list<double> values) {
  return std::ranges::all_of(values, [](double value) { return std::isfinite(value) && value >= 0; });
}

bool is_possible(const StepTotals& totals) {
  return totals.restored_from <= static_cast<std::uint8_t>(Source::peer) && totals.restored.step >= 0 &&
         totals.first_step >= -1 && totals.first_step <= totals.last_step && totals.rolled_back_to >= -1 &&
         are_times({totals.began_at, totals.restore_s, totals.first_step_at, totals.last_step_at,
                    totals.stall_s, totals.stall_before_last_step_s, totals.longest_stall_s});
}

bool is_possible(const StepSpan& span, std::int64_t after_step) {
  return span.last_step > after_step && are_times({span.last_step_at}) && std::isfinite(span.loss_min) &&
         std::isfinite(span.loss_max);
}

template <class Dated>
bool is_possible_event(const Dated& event) {
  return event.step >= 0 && are_times({event.time}) && static_cast<std::size_t>(event.cause) < kCauseCount;
}

void validate_journal(const Journal& journal) {
  std::int64_t step = -1;
  const auto follows = [&step](const StepSpan& span) {
    return is_possible(span, std::exchange(step, span.last_step));
  };
  if (!is_possible(journal.totals) || !are_times({journal.writes.write_s}) ||
      !std::ranges::all_of(journal.spans, follows) ||
      !std::ranges::all_of(journal.events, is_possible_event<Journal::Event>) ||
      !std::ranges::all_of(journal.writes.commits, is_possible_event<Journal::Commit>))
    fail(ErrorCode::corrupt, "it has a figure that cannot be");
}

}  // namespace

void Journal::Writes::add(const Writes& more) {
  raw_bytes += more.raw_bytes;
  written_bytes += more.written_bytes;
  write_s += more.write_s;
  // The sample has every commit whose number is a multiple of this.
  const auto stride = [this] {
    return std::bit_ceil(std::min<std::uint64_t>(checkpoints / kCommits + 1, 1U << 31));
  };
  for (const Commit& commit : more.commits) {
    const std::uint64_t before = stride();
    if (checkpoints++ % before == 0 && commits.size() < kCommits) commits.push_back(commit);
    if (stride() == before) continue;
    for (std::size_t i = 0; i < commits.size(); i += 2) commits[i / 2] = commits[i];
    commits.resize((commits.size() + 1) / 2);
  }
}

void Journal::take_from(const StepLog& log, bool with_details) {
  if (is_possible(log.totals)) totals = log.totals;
  spans.clear();
  events.clear();
  if (!with_details) return;
  for (const StepSpan& span : log.spans) {
    if (is_possible(span, spans.empty() ? -1 : spans.back().last_step)) spans.push_back(span);
  }
  for (std::uint64_t back = std::min<std::uint64_t>(log.event_count, StepLog::kEvents); back > 0; --back) {
    const auto& [step, time, cause, text] = log.events[(log.event_count - back) % StepLog::kEvents];
    Event event{step, time, cause, {text.begin(), std::ranges::find(text, '\0')}};
    if (is_possible_event(event)) events.push_back(std::move(event));
  }
}

Journal Journal::parse(std::string_view bytes, std::string_view label) {
  return unseal<Journal>(kJournalMagic, bytes, label, validate_journal);
}

std::optional<Journal> Journal::read(Disk& disk, std::uint32_t attempt, std::uint32_t rank) {
  const std::string path = journal_path(attempt, rank);
  const auto bytes = read_file(disk, path, kJournalBytes);
  return bytes ? std::optional(parse(*bytes, disk.label(path))) : std::nullopt;
}

std::string Journal::serialize() const { return seal(kJournalMagic, *this); }

void Journal::write(Disk& disk, std::uint32_t attempt, std::uint32_t rank) const {
  replace_hint(disk, journal_path(attempt, rank), serialize());
}

}  // namespace ckptd
