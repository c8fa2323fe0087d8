#include "libclient/capture/alarm_reporter.hpp"

#include "libclient/capture/diagnosis.hpp"
#include "libclient/peers/context.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {
namespace {

// Where nodes have disks of their own, a new one knows of none.
Troubles agree_on_troubles(Disk& disk, const Session& session, const Group& group) {
  Troubles troubles;
  group.together([&] {
    if (session.rank() == 0) troubles = read_troubles(disk);
  });
  const std::int64_t holder = group.max({troubles.list.empty() ? -1 : std::int64_t{group.rank()}})[0];
  if (holder >= 0) troubles = group.share(troubles, static_cast<std::uint32_t>(holder));
  troubles.end_before(session.attempt().number);
  return troubles;
}

}  // namespace

AlarmReporter::AlarmReporter(Disk& disk, Session& session, const Group& group, Recorder& recorder, Warn warn)
    : session_(session),
      group_(group),
      recorder_(recorder),
      warn_(std::move(warn)),
      log_(agree_on_troubles(disk, session, group)) {}

void AlarmReporter::add(const AlarmNews& news, std::uint32_t attempt,
                        const std::optional<CheckpointId>& parent) {
  if (news.alarms.any()) unreported_.add(news);
  const auto last_step = [this] {
    return log_.troubles().list.empty() ? -1 : log_.troubles().list.back().step;
  };
  const std::int64_t before = last_step();
  if (!log_.add(news, attempt, parent)) return;
  if (last_step() != before) finding_.clear();
  has_changed_ = true;
  send_again();
}

void AlarmReporter::send_again() {
  if (has_changed_ && session_.rank() == 0) session_.notify(protocol::NoteTroubles{log_.troubles()});
}

std::vector<std::string> AlarmReporter::report(const std::function<std::string()>& figures,
                                               const std::optional<CheckpointId>& parent) {
  if (unreported_.alarms.none()) return {};
  const AlarmNews news = std::exchange(unreported_, {});
  std::vector<std::string> names;
  std::string threat;
  for (std::size_t i = 0; i < kCauseCount; ++i) {
    const auto alarm = static_cast<Cause>(i);
    if (!news.alarms[i]) continue;
    names.emplace_back(alarm_name(alarm));
    std::string text = cat(detail_of(alarm), " at step ", news.alarm_step);
    if (threatens_weights(alarm) && threat.empty()) {
      const std::string own = figures();
      const std::string tensors =
          diagnose(session_, news.alarm_step, parent, session_.opened().config.copy_threads);
      if (!own.empty()) text += cat(": ", own);
      if (own.empty() && news.alarm_rank != group_.rank()) text += cat(", on rank ", news.alarm_rank);
      if (!tensors.empty()) text += cat(". ", tensors);
      if (finding_.empty()) finding_ = text;
      // The capture has warned of replicas, and named them.
      if (alarm != Cause::replicas_differ) threat = text;
    }
    recorder_.on_alarm(news.alarm_step, alarm, text);
  }
  if (!threat.empty()) warn_(cat(threat, ". `rollback` goes back to a state from before that"));
  return names;
}

void AlarmReporter::on_rolled_back(const CheckpointId& target, std::uint32_t next_attempt) {
  log_.on_rolled_back(target, next_attempt);
  has_changed_ = true;
  const Trouble& trouble = log_.troubles().list.back();
  const std::string finding = std::exchange(finding_, {});
  const std::string text =
      cat("rolled back to step ", target.step, ", since ",
          finding.empty() ? cat(detail_of(trouble.cause), " at step ", trouble.step) : finding);
  recorder_.on_rolled_back(target.step, text);
  warn_(text);
  std::optional<protocol::Failure> failure;
  group_.together([&] {
    if (session_.rank() != 0) return;
    failure = failure_in([this] {
      session_.request(protocol::NoteTroubles{log_.troubles()}, "the daemon to note the rollback");
    });
  });
  if (failure)
    warn_(cat("a restart before the next save would not know of this rollback: ", failure->message));
}

}  // namespace ckptd
