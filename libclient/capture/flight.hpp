#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "libclient/capture/capture.hpp"
#include "libclient/session/slot_loan.hpp"

namespace ckptd {

// A state that has been checked and laid out.
struct Prepared {
  FlatTree tree;  // its sources last only as long as the call to `save`
  Description description;
  std::string encoded;
  std::uint64_t data_bytes = 0;
  Cause cause = Cause::none;
};

// One snapshot, from the start of its copy until the client has taken note of it.
class Flight {
 public:
  Flight(Session& session, std::unique_ptr<SlotLoan> loan, Prepared state, std::shared_ptr<Ticket> its_ticket)
      : prepared(std::move(state)),
        ticket(std::move(its_ticket)),
        session_(session),
        loan_(std::move(loan)) {}
  Flight(const Flight&) = delete;
  Flight& operator=(const Flight&) = delete;
  ~Flight();

  const Capture& start_copy(const Capture::Options& options);
  void read_late_metrics();
  // Writes the description, which is all that the slot needs besides the copy.
  void seal(const SnapshotHeader& header, const SlotState& state);
  [[nodiscard]] bool is_sealed() const { return state_.has_value(); }
  // Goes on with the copy on a thread, which also publishes the slot if it has been sealed by now.
  void go_on_in_background();
  [[nodiscard]] bool is_in_background() const { return in_background_; }
  void finish_copy();  // it may be called again
  void give_up_in(double seconds) { capture_->give_up_in(seconds); }
  [[nodiscard]] std::string pin_refusal() const { return loan_->slot().pins.refusal(); }
  void publish();
  // Hands the slot back, unless it has been published.
  void let_go();
  [[nodiscard]] bool is_over() const { return loan_ == nullptr; }

  Prepared prepared;
  const std::shared_ptr<Ticket> ticket;
  std::function<Metrics()> late_metrics;
  std::function<std::string()> find_change;
  bool has_late_metrics = false;
  bool was_interrupted = false;
  double stall_s = 0;
  bool wait_is_stall = true;  // a GPU goes on working while the host waits
  // What sealing took from the client, which a failure gives back.
  std::optional<std::int64_t> previous_step;
  Cause alarm = Cause::none;

 private:
  Session& session_;
  std::unique_ptr<SlotLoan> loan_;
  std::optional<Capture> capture_;
  std::optional<SlotState> state_;
  bool in_background_ = false;
  bool copied_ = false;
  bool published_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace ckptd
