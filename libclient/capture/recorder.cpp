#include "libclient/capture/recorder.hpp"

#include <algorithm>

#include "common/os/system.hpp"

namespace ckptd {

Recorder::Recorder(Session& session)
    : session_(session), opened_at_(session.wall_s()), page_(session.control()) {
  const Lock lock(mutex_);
  page_->log = {.totals = {.attempt = session.attempt().number, .began_at = opened_at_}};
}

void Recorder::follow_page() {
  auto page = session_.control();
  if (page == page_) return;
  page->log = page_->log;
  page->log_version += 2;
  counts_.checkpoints += page_->checkpoints;
  counts_.raw_bytes += page_->raw_bytes;
  counts_.written_bytes += page_->written_bytes;
  page_ = std::move(page);
}

template <class Change>
void Recorder::change_log(Change change) {
  follow_page();
  ++page_->log_version;
  change(next_log_ ? *next_log_ : page_->log);
  ++page_->log_version;
}

const StepTotals& Recorder::totals() const { return next_log_ ? next_log_->totals : page_->log.totals; }

Recorder::Stall::~Stall() {
  const double stall_s = monotonic_seconds() - began_at_s_;
  const Lock lock(recorder_.mutex_);
  if (recorder_.trainer_ != std::this_thread::get_id()) return;
  recorder_.counts_.stall_s += stall_s;
  recorder_.counts_.last_stall_s += stall_s;
  recorder_.change_log([stall_s, began_at = recorder_.session_.wall_s() - stall_s](StepLog& log) {
    log.totals.stall_s += stall_s;
    // A save notes its step only after it has gathered the state.
    log.totals.stall_before_last_step_s += std::clamp(log.totals.last_step_at - began_at, 0.0, stall_s);
    log.totals.longest_stall_s = std::max(log.totals.longest_stall_s, stall_s);
  });
}

void Recorder::on_restored(const CheckpointId& id, Source source, double began_at) {
  const Lock lock(mutex_);
  restore_ = {.began_at = began_at,
              .restored = id,
              .restored_from = static_cast<std::uint8_t>(source),
              .restore_s = std::max(0.0, session_.wall_s() - began_at)};
}

void Recorder::on_step(std::int64_t step, std::uint32_t attempt, const std::optional<CheckpointId>& parent) {
  if (step < 0) return;
  const double now = session_.wall_s();
  const Lock lock(mutex_);
  step_ = step;
  if (attempt != totals().attempt) {
    next_log_ = attempt == page_->log.totals.attempt
                    ? nullptr
                    : std::make_unique<StepLog>(StepLog{.totals = {.attempt = attempt, .began_at = now}});
    last_loss_step_ = totals().last_step;
  }
  const StepTotals origin = parent == restore_.restored ? restore_ : StepTotals{.began_at = now};
  change_log([&](StepLog& log) {
    if (parent && log.totals.restored != *parent) {
      log.totals.began_at = std::min(log.totals.began_at, origin.began_at);
      log.totals.restored = *parent;
      log.totals.restored_from = origin.restored_from;
      log.totals.restore_s += origin.restore_s;
    }
    log.add_step(step, now);
  });
}

void Recorder::on_attempt_begun() {
  const Lock lock(mutex_);
  const auto begun = std::move(next_log_);
  if (begun) change_log([&begun](StepLog& log) { log = *begun; });
}

void Recorder::on_metrics(std::int64_t step, const Metrics& metrics) {
  const auto loss = metric_mean(metrics, "loss");
  const Lock lock(mutex_);
  if (!loss || step <= last_loss_step_) return;  // a step may be shown more than once
  last_loss_step_ = step;
  change_log([&](StepLog& log) { log.add_loss(step, *loss); });
}

void Recorder::on_save(bool was_skipped) {
  const Lock lock(mutex_);
  trainer_ = std::this_thread::get_id();
  ++counts_.saves;
  counts_.skips += was_skipped ? 1 : 0;
  counts_.last_stall_s = 0;
  change_log([was_skipped](StepLog& log) {
    ++log.totals.saves;
    log.totals.skips += was_skipped ? 1 : 0;
  });
}

void Recorder::on_alarm(std::int64_t step, Cause alarm, std::string_view text) {
  const Lock lock(mutex_);
  ++counts_.alarms;
  change_log([&, now = session_.wall_s()](StepLog& log) {
    ++log.totals.alarms;
    log.add_event(step, now, alarm, text);
  });
}

void Recorder::on_rolled_back(std::int64_t to_step, std::string_view text) {
  const Lock lock(mutex_);
  ++counts_.rollbacks;
  step_ = to_step;
  // An attempt that has not begun, or has saved nothing, goes on after the rollback.
  change_log([&, now = session_.wall_s()](StepLog& log) {
    log.add_event(std::max(log.totals.last_step, to_step), now, Cause::none, text);
    if (log.totals.saves > 0) log.totals.rolled_back_to = to_step;
  });
}

void Recorder::refresh() {
  const Lock lock(mutex_);
  follow_page();
}

std::optional<std::int64_t> Recorder::last_step() const {
  const Lock lock(mutex_);
  return step_;
}

std::int64_t Recorder::steps_at_risk() const {
  const StepTotals& now = totals();
  std::int64_t durable = page_->durable_attempt != 0 ? page_->durable_step.load() : 0;
  // What an earlier attempt wrote beyond the state that this one went on from is of no use to it.
  if (page_->durable_attempt != now.attempt) durable = std::min(durable, now.restored.step);
  return std::max<std::int64_t>(step_.value_or(0) - durable, 0);
}

std::map<std::string, double> Recorder::stats() {
  const Lock lock(mutex_);
  follow_page();
  const auto real = [](auto number) { return static_cast<double>(number); };
  const double raw_bytes = real(counts_.raw_bytes + page_->raw_bytes);
  const double written_bytes = real(counts_.written_bytes + page_->written_bytes);
  const double open_s = session_.wall_s() - opened_at_;
  return {{"saves", real(counts_.saves)},
          {"skips", real(counts_.skips)},
          {"stall_seconds", counts_.stall_s},
          {"last_stall_seconds", counts_.last_stall_s},
          {"stall_share", open_s > 0 ? std::min(counts_.stall_s / open_s, 1.0) : 0},
          {"steps_at_risk", real(steps_at_risk())},
          {"checkpoints", real(counts_.checkpoints + page_->checkpoints)},
          {"bytes_written", written_bytes},
          {"bytes_spared", std::max(raw_bytes - written_bytes, 0.0)},
          {"alarms", real(counts_.alarms)},
          {"rollbacks", real(counts_.rollbacks)}};
}

}  // namespace ckptd
