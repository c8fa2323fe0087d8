#include "libclient/capture/flight.hpp"

#include "common/os/system.hpp"

namespace ckptd {

Flight::~Flight() {
  if (thread_.joinable()) thread_.join();
}

const Capture& Flight::start_copy(const Capture::Options& options) {
  return capture_.emplace(prepared.description.arrays, prepared.tree.sources, loan_->slot(), options);
}

void Flight::seal(const SnapshotHeader& header, const SlotState& state) {
  loan_->slot().describe(header, prepared.encoded);
  session_.track(ticket);
  state_ = state;
}

void Flight::go_on_in_background() {
  thread_ = start_thread([this, publishes = is_sealed()] {
    try {
      capture_->finish();
      if (publishes) publish();
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
  });
  in_background_ = true;
}

void Flight::finish_copy() {
  if (!in_background_ && !std::exchange(copied_, true)) capture_->finish();
  if (thread_.joinable()) thread_.join();
  if (failure_) std::rethrow_exception(failure_);
}

void Flight::let_go() {
  if (capture_ && capture_->is_stuck()) loan_->retire();
  capture_.reset();
  loan_.reset();
}

void Flight::read_late_metrics() {
  if (!late_metrics || has_late_metrics) return;
  Metrics late = late_metrics();
  if (std::exchange(has_late_metrics, true)) return;  // a signal handler got here meanwhile
  prepared.description.metrics.merge(late);
  check_metrics(prepared.description.metrics);
  prepared.encoded = encode(prepared.description);
}

void Flight::publish() {
  if (published_) return;
  loan_->publish(state_.value());
  published_ = true;
  const auto control = session_.control();
  ControlPage& page = control_page(*control);
  ++page.captures;
  if (page.wants_snapshot.exchange(0) != 0 || state_->owed) session_.notify(protocol::Wake{});
}

}  // namespace ckptd
