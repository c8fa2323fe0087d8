#include "libclient/capture/pending_snapshot.hpp"

#include "common/os/assert.hpp"
#include "common/os/system.hpp"

namespace ckptd {

PendingSnapshot::PendingSnapshot(Session& session, Room::Taken room, SlotLayout layout, CapturePlan plan,
                                 std::shared_ptr<Ticket> ticket, const StateCopy::Options& options,
                                 std::function<Metrics()> late_metrics)
    : session_(session),
      loan_(std::move(room.loan)),
      layout_(std::move(layout)),
      plan_(std::move(plan)),
      ticket_(std::move(ticket)),
      late_metrics_(std::move(late_metrics)) {
  if (room.window) {
    plan_.chunks = std::move(*room.window);
    feeder_.emplace(loan_->slot(), layout_, plan_.chunks, options.device_timeout_s);
  } else {
    copy_.emplace(layout_, plan_, options);
  }
}

PendingSnapshot::~PendingSnapshot() {
  if (stage_ != Stage::released) release();
}

std::string PendingSnapshot::pin_refusal() const {
  for (const auto& block : plan_.chunks.blocks) {
    if (std::string refusal = pins_of(*block).refusal(); !refusal.empty()) return refusal;
  }
  return {};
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
  header_ = header;
  session_.track(ticket_);
  published_state_ = state;
  published_state_->streamed = feeder_.has_value();
}

void PendingSnapshot::copy_the_rest() {
  if (copy_) copy_->finish();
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
  loan_->slot().describe(header_, layout_.encoded, plan_.chunks, plan_.is_in_slot ? layout_.data_bytes : 0);
  loan_->publish(*published_state_);
  advance(Stage::copied, Stage::published);
  const auto control = session_.control();
  ++control->captures;
  std::uint64_t copied_bytes = 0;
  for (const ChunkPlace& place : layout_.places)
    copied_bytes += feeder_ || plan_.copies(place.index) ? place.size_bytes : 0;
  control->copied_bytes = copied_bytes;
  if (control->take_wishes() || published_state_->owed) session_.notify(protocol::Wake{});
}

void PendingSnapshot::release() {
  if (thread_ && thread_->joinable()) thread_->join();
  if (copy_ && copy_->is_stuck()) {
    if (plan_.is_in_slot) loan_->retire();
    for (const auto& block : plan_.chunks.blocks) {
      if (auto* segment = dynamic_cast<Segment*>(block.get())) segment->spoil();
    }
  }
  copy_.reset();
  loan_.reset();
  stage_ = Stage::released;
}

}  // namespace ckptd
