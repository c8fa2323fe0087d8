#include "libclient/capture/timeline.hpp"

#include "common/os/assert.hpp"

namespace ckptd {

bool Timeline::on_restored(const CheckpointId& id) {
  restored_ = id;
  previous_step_ = id.step;
  restored_earlier_ = last_id_ && id < *last_id_;
  return restored_earlier_;
}

Timeline::Transition Timeline::transition_to(std::int64_t step) const {
  if (!last_id_) return Transition::begin;
  if (restored_earlier_) return Transition::back_after_restore;
  return step < last_id_->step ? Transition::back_to_lower_step : Transition::none;
}

CheckpointId Timeline::assign_id(std::uint32_t attempt, std::int64_t step) {
  const bool again = last_id_ && last_id_->attempt == attempt && last_id_->step == step;
  const CheckpointId id{attempt, step, again ? last_id_->repeat + 1 : 0};
  CKPTD_ASSERT(!last_id_ || *last_id_ < id);
  restored_earlier_ = false;
  last_id_ = id;
  return id;
}

void Timeline::on_captured(std::shared_ptr<Ticket> ticket, SaveOptions options) {
  CKPTD_ASSERT(ticket->sequence == next_sequence());
  last_sequence_ = ticket->sequence;
  newest_ = std::move(ticket);
  newest_options_ = std::move(options);
  uncaptured_step_.reset();
}

void Timeline::on_skipped_by_some_rank(std::int64_t step) {
  if (newest_ != newest_whole_) newest_->missed = true;
  newest_ = newest_whole_;
  uncaptured_step_ = step;
}

}  // namespace ckptd
