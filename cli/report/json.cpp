#include "common/state/json.hpp"
#include "cli/report/views.hpp"

namespace ckptd::cli::story {
namespace {

template <class T>
Value or_null(const std::optional<T>& value) {
  return value ? Value(*value) : Value();
}

Value count_value(std::uint64_t count) { return std::min<std::uint64_t>(count, INT64_MAX); }

// What only journals tell is null without them.
void append(Dict& fields, Dict more, bool is_known = true) {
  for (auto& field : more)
    fields.emplace_back(std::move(field.first), is_known ? std::move(field.second) : Value());
}

Dict time_fields(const Times& times) {
  return {{"useful_seconds", times.useful_s},
          {"lost_seconds", times.lost_s},
          {"stall_seconds", times.stall_s},
          {"restart_seconds", times.restart_s},
          {"stopped_seconds", times.stopped_s}};
}

Dict write_fields(const Journal::Writes& writes) {
  return {{"checkpoints", count_value(writes.checkpoints)},
          {"bytes_written", count_value(writes.written_bytes)},
          {"bytes_spared", count_value(spared_bytes(writes))}};
}

Value rank_value(const RankStory& rank) {
  const StepTotals& totals = rank.totals;
  const char* source = source_name(totals);
  return Dict{{"rank", rank.rank},
              {"source", source != nullptr ? Value(source) : Value()},
              {"restore_seconds", totals.restore_s},
              {"last_step", totals.last_step},
              {"saves", count_value(totals.saves)},
              {"skips", count_value(totals.skips)},
              {"stall_seconds", totals.stall_s},
              {"longest_stall_seconds", totals.longest_stall_s}};
}

Value event_value(const Journal::Event& event) {
  return Dict{{"event", event.cause == Cause::none ? "rollback" : alarm_name(event.cause)},
              {"step", event.step},
              {"time", event.time},
              {"text", event.text}};
}

Value attempt_value(const AttemptStory& attempt) {
  const auto& resumed = attempt.resumed;
  Dict fields{{"attempt", attempt.number},
              {"ending", ending_name(attempt.ending)},
              {"failed_ranks", list_of(attempt.failed_ranks)},
              {"world_size", or_null(attempt.world_size)},
              {"host", attempt.host.empty() ? Value() : attempt.host},
              {"began", or_null(attempt.began_at)},
              {"ended", or_null(attempt.ended_at)},
              {"resumed", resumed ? Dict{{"attempt", resumed->attempt}, {"step", resumed->step}} : Value()},
              {"first_step", or_null(attempt.first_step)},
              {"last_step", or_null(attempt.last_step)}};
  Dict recorded{{"steps", attempt.steps},
                {"steps_lost", attempt.steps_lost},
                {"steps_redone", attempt.steps_redone},
                {"saves", count_value(attempt.most(&StepTotals::saves))},
                {"skips", count_value(attempt.most(&StepTotals::skips))},
                {"alarms", count_value(attempt.most(&StepTotals::alarms))},
                {"rollbacks", attempt.rollbacks()}};
  append(recorded, time_fields(attempt.times));
  append(fields, std::move(recorded), attempt.has_journal());
  append(fields, write_fields(attempt.writes));
  List ranks;
  List events;
  for (const RankStory& rank : attempt.ranks) ranks.push_back(rank_value(rank));
  for (const Journal::Event& event : attempt.events) events.push_back(event_value(event));
  append(fields, {{"ranks", std::move(ranks)}, {"events", std::move(events)}});
  return fields;
}

}  // namespace

Value to_value(const Story& story) {
  const Totals& totals = story.totals;
  Dict fields{{"id", story.id},
              {"path", story.path},
              {"last_step", or_null(totals.last_step)},
              {"crashes", totals.crashes}};
  Dict recorded{{"steps", count_value(totals.steps)},
                {"steps_lost", count_value(totals.steps_lost)},
                {"steps_redone", count_value(totals.steps_redone)},
                {"saves", count_value(totals.saves)},
                {"skips", count_value(totals.skips)},
                {"alarms", count_value(totals.alarms)},
                {"rollbacks", totals.rollbacks},
                {"useful_share", or_null(totals.useful_share())}};
  append(recorded, time_fields(totals.times));
  append(fields, std::move(recorded), totals.journals > 0);
  append(fields, write_fields(totals.writes));
  List attempts;
  for (const AttemptStory& attempt : story.attempts) attempts.push_back(attempt_value(attempt));
  append(fields, {{"attempts", std::move(attempts)}, {"notes", list_of(story.notes)}});
  return fields;
}

}  // namespace ckptd::cli::story
