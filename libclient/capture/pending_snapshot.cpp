#include "libclient/capture/pending_snapshot.hpp"

#include "common/os/assert.hpp"
#include "common/os/system.hpp"

namespace ckptd {

PendingSnapshot::PendingSnapshot(Session& session, std::unique_ptr<SlotLoan> loan, SlotLayout layout,
                                 std::shared_ptr<Ticket> ticket, const StateCopy::Options& options,
                                 std::function<Metrics()> late_metrics)
    : session_(session),
      loan_(std::move(loan)),
      layout_(std::move(layout)),
      ticket_(std::move(ticket)),
      late_metrics_(std::move(late_metrics)),
      copy_(std::in_place, layout_.description.arrays, layout_.tree.sources, loan_->slot(), options) {}

PendingSnapshot::~PendingSnapshot() {
  if (stage_ != Stage::released) release();
}

void PendingSnapshot::advance(Stage from, Stage to) {
  CKPTD_ASSERT(stage_ == from);
  stage_ = to;
}

void PendingSnapshot::read_late_metrics() {
  if (!late_metrics_ || has_read_late_metrics_) return;
  Metrics late = late_metrics_();
  if (std::exchange(has_read_late_metrics_, true)) return;  // a signal handler got here meanwhile
  layout_.description.metrics.merge(late);
  check_metrics(layout_.description.metrics);
  layout_.encoded = encode(layout_.description);
}

void PendingSnapshot::describe(const SnapshotHeader& header, const SlotState& state) {
  CKPTD_ASSERT(stage_ <= Stage::copied && !is_described());
  loan_->slot().describe(header, layout_.encoded);
  session_.track(ticket_);
  published_state_ = state;
}

void PendingSnapshot::copy_the_rest() {
  copy().finish();
  advance(Stage::copying, Stage::copied);
}

void PendingSnapshot::continue_in_background() {
  CKPTD_ASSERT(stage_ == Stage::copying && !is_in_background());
  thread_ = start_thread([this, publishes = is_described()] {
    try {
      copy_the_rest();
      if (publishes) publish();
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
  });
}

void PendingSnapshot::finish_copy() {
  if (thread_ && thread_->joinable()) thread_->join();
  if (failure_) std::rethrow_exception(failure_);
  if (stage_ == Stage::copying) copy_the_rest();
}

void PendingSnapshot::publish() {
  if (stage_ == Stage::published) return;
  CKPTD_ASSERT(stage_ == Stage::copied && is_described());
  loan_->publish(*published_state_);
  advance(Stage::copied, Stage::published);
  const auto control = session_.control();
  ++control->captures;
  if (control->wants_snapshot.exchange(0) != 0 || published_state_->owed) session_.notify(protocol::Wake{});
}

void PendingSnapshot::release() {
  if (thread_ && thread_->joinable()) thread_->join();
  if (copy().is_stuck()) loan_->retire();
  copy_.reset();
  loan_.reset();
  stage_ = Stage::released;
}

}  // namespace ckptd
