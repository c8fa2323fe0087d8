#pragma once

#include <map>
#include <memory>

#include "common/ipc/protocol.hpp"
#include "common/ipc/slot.hpp"
#include "common/os/mutex.hpp"
#include "libclient/session/deadline.hpp"
#include "libclient/session/ring_view.hpp"

namespace ckptd {

// What becomes of one snapshot. The caller's `Save` shares it.
struct Ticket {
  std::uint64_t sequence = 0;
  CheckpointId id;
  std::optional<protocol::Committed> committed;  // guarded by the session
  bool missed = false;                           // another rank did not capture it
  bool dropped = false;                          // its copy failed after `save` had returned
};

// A trainer's hold on its run: what the daemon has told it, and the way to ask for more. It outlives any one
// daemon, and hands the ring to the next. A subclass carries the messages: SocketSession, or the
// simulation's. Threads may share it.
class Session {
 public:
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  virtual ~Session() = default;

  // See Deadline::Limits. It is set before the session is shared.
  std::function<std::string()> explain_stall;

  // As the first daemon gave it.
  [[nodiscard]] const protocol::Opened& opened() const { return opened_; }
  [[nodiscard]] protocol::AttemptKey attempt() const;
  // These two count within the directory, as in SnapshotHeader.
  [[nodiscard]] std::uint32_t rank() const { return header_.rank; }
  [[nodiscard]] std::uint32_t rank_in_job(std::uint32_t rank) const {
    return header_.is_of_share() ? node_ranks_.at(rank) : rank;
  }
  // For a snapshot that is captured now.
  [[nodiscard]] SnapshotHeader new_header(const CheckpointId& id, std::uint64_t data_bytes) const;
  // Whether this rank of a job of this size saved it.
  [[nodiscard]] bool is_own(const SnapshotHeader& header) const;
  [[nodiscard]] RingView ring() const;
  [[nodiscard]] protocol::Grant grant() const;
  [[nodiscard]] std::vector<std::shared_ptr<Slot>> slots() const;
  // Oldest first.
  [[nodiscard]] std::vector<SlotView> snapshots() const { return ready_slots(slots()); }
  [[nodiscard]] std::optional<SlotView> find_snapshot(std::uint64_t sequence) const;
  [[nodiscard]] std::optional<SlotView> find_snapshot(const CheckpointId& id) const;
  // As Slot::owe, on whichever slot holds it.
  bool owe(std::uint64_t sequence, Cause cause, bool protect = false);
  [[nodiscard]] std::shared_ptr<ControlPage> control() const;

  // Waits for the answer, and throws it if it is a Failure. If the daemon dies first, the next one is asked.
  protocol::Message request(const protocol::Body& body, std::string_view what,
                            std::optional<double> timeout_s = {});
  // Sends it if it can, and ignores the answer.
  virtual void notify(protocol::Body body) = 0;
  // Returns once a daemon holds the ring.
  virtual void wait_connected() = 0;
  [[nodiscard]] Deadline deadline(std::optional<double> timeout_s = {}) const;
  // Sleeps a moment.
  virtual void pause(Deadline& deadline, std::string_view what) = 0;

  // Says that the state is on this GPU. The ring is then pinned, and new memory lies on its NUMA node.
  virtual void use_device(int device) = 0;
  [[nodiscard]] virtual protocol::Reserve reservation(const protocol::Demand& demand) const = 0;
  [[nodiscard]] virtual double wall_s() const = 0;

  // Has the ticket told of its snapshot's commit.
  void track(const std::shared_ptr<Ticket>& ticket);
  [[nodiscard]] std::optional<protocol::Committed> committed(const Ticket& ticket) const;
  // Each of these throws a failure once.
  void raise_write_failure();
  void raise_ring_failure();
  void forget_ring_failure();
  // Why the last try to write that snapshot failed, if one has.
  [[nodiscard]] std::optional<protocol::Failure> failure_of(std::uint64_t sequence) const;
  // Throws when the session is over for good.
  void check() const;

  // Disconnects and unmaps the ring. Calls that wait on other threads then throw.
  void shut();

 protected:
  Session(protocol::Open request, std::function<void()> on_wait);

  virtual protocol::Message exchange(const protocol::Body& body, Deadline& deadline,
                                     std::string_view what) = 0;
  virtual void disconnect() = 0;
  virtual void on_new_block(const std::shared_ptr<Block>& block) = 0;

  // What to send a new daemon. The caller puts its own descriptors before those of the ring.
  [[nodiscard]] std::pair<protocol::Open, std::vector<Fd>> opening() const;
  // Takes the answer to that. Throws unless it is Opened.
  void on_opened(protocol::Message& answer);
  // Takes note of any other message, be it an event or an answer.
  void on_message(protocol::Message& message);
  // For news of the ring that could not be taken in. The slots stay, and the next save asks for the ring
  // again.
  void on_ring_missed(const Error& error);
  // For a failed attempt to connect again. Some failures end the session.
  void on_reconnect_failed(const protocol::Failure& failure);
  void end(const protocol::Failure& failure);
  [[nodiscard]] bool has_ended() const;

 private:
  const std::function<void()> on_wait_;
  const SnapshotHeader header_;  // has only the ranks
  const std::vector<std::uint32_t> node_ranks_;
  protocol::Opened opened_;  // set once, before the session is shared

  mutable Mutex mutex_;
  protocol::Open open_ CKPTD_GUARDED_BY(mutex_);
  RingView ring_ CKPTD_GUARDED_BY(mutex_);
  std::shared_ptr<SharedMemory> control_ CKPTD_GUARDED_BY(mutex_);
  std::map<std::uint64_t, std::weak_ptr<Ticket>> tickets_ CKPTD_GUARDED_BY(mutex_);  // by sequence
  std::size_t prune_tickets_at_ CKPTD_GUARDED_BY(mutex_) = 0;
  std::optional<protocol::WriteFailed> write_failure_ CKPTD_GUARDED_BY(mutex_);
  std::optional<protocol::WriteFailed> last_failed_ CKPTD_GUARDED_BY(mutex_);  // even once it is raised
  std::optional<protocol::Failure> ring_failure_ CKPTD_GUARDED_BY(mutex_);
  std::optional<protocol::Failure> ended_ CKPTD_GUARDED_BY(mutex_);
};

// The body of an answer. Throws a Failure as an Error.
template <class Expected>
Expected& answer_of(protocol::Message& message) {
  if (const auto* failure = std::get_if<protocol::Failure>(&message.body))
    throw_error(failure->code, failure->message);
  auto* answer = std::get_if<Expected>(&message.body);
  if (answer == nullptr) fail(ErrorCode::daemon, "the daemon sent an answer that does not fit the request");
  return *answer;
}

}  // namespace ckptd
