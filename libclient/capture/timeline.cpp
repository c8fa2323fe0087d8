#include "libclient/capture/timeline.hpp"

#include <algorithm>

#include "common/os/assert.hpp"

namespace ckptd {

void Timeline::on_restored(const Reading& reading) {
  if (!last_id_) {
    if (reading.named_no_step && (reading.is_whole || !resumed_)) {
      head_ = resumed_ = reading.id;  // damage may have ruled out what is listed above it
    } else if (reading.is_whole) {
      resumed_ = std::max(resumed_.value_or(reading.id), reading.id);
    }
    if (!head_) head_ = reading.newest_listed;
  }
  // A look at a part says less of where training will go on than a whole restore before it.
  if (!reading.is_whole && earlier_ && (earlier_->is_whole || is_going_back_)) return;
  if (has_rolled_back_) return reading.is_whole ? roll_back_to(reading.id) : void();
  const CheckpointId head = head_.value_or(reading.id);
  if (std::exchange(is_going_back_, false) || !last_id_) previous_step_ = head.step;
  if (reading.id < head) {
    earlier_ = reading;
  } else if (reading.is_whole) {
    earlier_.reset();
  }
}

bool Timeline::go_back_for(std::int64_t step) {
  if (is_going_back_ || !earlier_ || !head_) return false;
  // After a whole restore, the newest step is being trained again. Or the restored one is of an older
  // attempt that had got further.
  const std::int64_t restored = earlier_->id.step;
  const bool follows_restored = step == head_->step || (restored > head_->step && step >= restored);
  is_going_back_ = step < head_->step || (earlier_->is_whole && follows_restored);
  if (is_going_back_) previous_step_ = restored;
  return is_going_back_;
}

void Timeline::roll_back_to(const CheckpointId& id) {
  earlier_ = Reading{id, id, true, false};
  resumed_ = id;
  is_going_back_ = has_rolled_back_ = true;
  previous_step_ = id.step;
  newest_ = newest_whole_ = nullptr;
  uncaptured_step_.reset();
}

Timeline::Transition Timeline::transition_to(std::int64_t step) const {
  if (!last_id_) return Transition::begin;
  if (is_going_back_ || has_rolled_back_) return Transition::back_after_restore;
  return step < last_id_->step ? Transition::back_to_lower_step : Transition::none;
}

CheckpointId Timeline::assign_id(std::uint32_t attempt, std::int64_t step) {
  const bool again = last_id_ && last_id_->attempt == attempt && last_id_->step == step;
  const CheckpointId id{attempt, step, again ? last_id_->repeat + 1 : 0};
  CKPTD_ASSERT(!last_id_ || *last_id_ < id);
  resumed_ = parent();
  earlier_.reset();
  is_going_back_ = has_rolled_back_ = false;
  head_ = last_id_ = id;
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
