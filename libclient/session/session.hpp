#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "common/ipc/slot.hpp"
#include "common/os/numa.hpp"
#include "libclient/session/link.hpp"

namespace ckptd {

// What becomes of one captured snapshot.
struct Ticket {
  std::uint64_t sequence = 0;
  CheckpointId id;
  std::optional<protocol::Committed> committed;  // guarded by the session
  bool missed = false;                           // another rank did not capture it
  bool dropped = false;                          // its copy failed after `save` had returned
};

struct RingView {
  std::vector<std::shared_ptr<Slot>> slots;  // all of them ClientSlots
  std::uint32_t granted_slots = 0;
  std::uint64_t slot_bytes = 0;
};

// A trainer's connection to its daemon. A thread of its own takes in events, maps and pins new slots ahead of
// need and, when the daemon dies, hands the ring to the next one.
class Session {
 public:
  Session(Fd directory, protocol::Open request, std::string program, std::function<void()> on_wait);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { shut(); }

  // See Deadline::Limits. It is set before the session is shared.
  std::function<std::string()> explain_stall;

  // As the first daemon gave them.
  [[nodiscard]] const protocol::Opened& opened() const { return opened_; }
  [[nodiscard]] protocol::AttemptKey attempt() const;
  [[nodiscard]] RingView ring() const;
  [[nodiscard]] std::shared_ptr<SharedMemory> control() const;

  // Says that the state is on this GPU. Slots are then pinned, and new ones lie on its NUMA node.
  void use_device(int device);
  [[nodiscard]] protocol::Reserve reservation(std::uint64_t slot_bytes) const;

  // Waits for the answer. If the daemon dies first, the next one is asked.
  protocol::Message request(const protocol::Body& body, std::string_view what,
                            std::optional<double> timeout_s = {});
  // Sends it if it can, and ignores the answer.
  void notify(protocol::Body body);
  // Returns once a daemon holds the ring.
  void wait_connected();

  [[nodiscard]] Deadline deadline(std::optional<double> timeout_s = {}) const;
  // Sleeps a moment.
  void pause(Deadline& deadline, std::string_view what);

  void track(const std::shared_ptr<Ticket>& ticket);
  [[nodiscard]] std::optional<protocol::Committed> committed(const Ticket& ticket) const;
  // Each of these throws a failure once.
  void raise_write_failure();
  void raise_ring_failure();
  // Throws when the session is over for good.
  void check() const;

  // Disconnects and unmaps the ring. Calls that wait on other threads then throw.
  void shut();

 private:
  struct Pending {
    const protocol::Body* body;
    std::optional<protocol::Message> answer;
  };

  protocol::Opened handshake(const std::function<void()>& on_wait);
  void serve();
  void exchange_messages();
  void reconnect();
  void handle(protocol::Message message);
  void set_slots(std::vector<Fd> fds);
  void map_ahead();
  void pin_ahead();
  void send_locked(std::uint64_t number, protocol::Body body);
  void wait_locked(std::unique_lock<std::mutex>& lock, Deadline& deadline, std::string_view what,
                   int period_ms, const std::function<bool()>& done);
  void nudge() const;

  const Fd directory_;
  const std::string socket_path_;
  const std::string program_;
  const std::function<void()> on_wait_;
  const Fd doorbell_;
  protocol::Opened opened_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  protocol::Open open_;
  std::optional<Link> link_;
  RingView ring_;
  std::shared_ptr<SharedMemory> control_;
  std::vector<std::pair<std::weak_ptr<Slot>, std::uint64_t>> unmapped_;  // with the bytes done so far
  std::optional<int> device_;
  numa::Node node_ = numa::node_of_cpus(numa::own_cpus());
  bool pinning_ = false;  // some slot may still need it
  std::map<std::uint64_t, Pending> pending_;
  std::uint64_t requests_ = 0;
  std::map<std::uint64_t, std::weak_ptr<Ticket>> tickets_;
  std::size_t prune_tickets_at_ = 0;
  std::optional<protocol::WriteFailed> write_failure_;
  std::string ring_failure_;
  std::string reconnect_failure_;
  std::optional<protocol::Failure> ended_;
  double reconnect_at_s_ = 0;
  std::thread thread_;
};

}  // namespace ckptd
