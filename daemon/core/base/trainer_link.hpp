#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/ipc/board.hpp"
#include "common/ipc/slot.hpp"
#include "daemon/core/base/services.hpp"

namespace ckptd {

// The trainer of one rank as its daemon knows it: whether it is there, its attempt, and the ways to reach it.
//
//   closed                    -> closed, crashed, awaited   a new daemon recovers the ring
//   any                       -> opening                    a trainer asks for the run
//   opening                   -> open, closed               it gets the run, or is turned away
//   awaited, opening, open    -> closed, crashed            it closes the run, or dies
class TrainerLink {
 public:
  enum class Stage : std::uint8_t {
    closed,   // no trainer has come yet, or the last one left in good order
    crashed,  // the last one died or failed
    awaited,  // it had the run open under the last daemon, and may still be writing into its ring
    opening,  // its lease is being claimed
    open,     // it has the control page, and gets events
  };

  explicit TrainerLink(const Services& services) : services_(services) {}

  // `stand_in` is set exactly when the stage is `awaited`, and tells when that process has died.
  void recover(Stage stage, const ProcessId& process, std::shared_ptr<Peer> stand_in);
  void begin_opening(std::shared_ptr<Peer> peer, const ProcessId& process);
  // Makes a new control page, and returns a descriptor of it for the trainer.
  Fd finish_opening();
  void turn_away();
  void end(bool crashed);
  void set_attempt(const protocol::AttemptKey& attempt) { attempt_ = attempt; }
  // Where the other ranks on this node learn of its end.
  void set_seat(std::shared_ptr<Seat> seat) { seat_ = std::move(seat); }

  // Does nothing unless the run is open.
  void tell(protocol::Body event, std::vector<Fd> fds = {}) const;
  // Only while the run is open.
  [[nodiscard]] ControlPage& control() const;

  // As in ControlPage, but it outlasts the trainer.
  [[nodiscard]] std::optional<CheckpointId> safe_step() const;

  [[nodiscard]] Stage stage() const { return stage_; }
  [[nodiscard]] bool is_open() const { return stage_ == Stage::open; }
  [[nodiscard]] bool has_crashed() const { return stage_ == Stage::crashed; }
  // Whether a trainer owns the ring, even one that cannot use the run yet.
  [[nodiscard]] bool is_present() const { return stage_ != Stage::closed && stage_ != Stage::crashed; }
  [[nodiscard]] const std::shared_ptr<Peer>& peer() const { return peer_; }  // null unless it is present
  [[nodiscard]] const ProcessId& process() const { return process_; }
  [[nodiscard]] const protocol::AttemptKey& attempt() const { return attempt_; }
  [[nodiscard]] double opened_at_s() const { return opened_at_s_; }
  // When a trainer last came or went.
  [[nodiscard]] double changed_at_s() const { return changed_at_s_; }

 private:
  const Services& services_;
  Stage stage_ = Stage::closed;
  std::shared_ptr<Peer> peer_;
  std::optional<SharedMemory> control_;
  std::shared_ptr<Seat> seat_;
  ProcessId process_;
  protocol::AttemptKey attempt_;
  std::optional<CheckpointId> safe_step_;
  double opened_at_s_ = 0;
  double changed_at_s_ = 0;
};

}  // namespace ckptd
