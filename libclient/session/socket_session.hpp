#pragma once

#include <thread>

#include "libclient/session/link.hpp"
#include "libclient/session/session.hpp"
#include "libclient/session/slot_warmer.hpp"
#include "store/disk/directory.hpp"

namespace ckptd {

// A session over the daemon's socket. A thread of its own takes in events, warms new slots and, when the
// daemon dies, starts the next one.
class SocketSession final : public Session {
 public:
  // Returns once the run is open. `program` is the daemon to start, or empty to look for it.
  SocketSession(Fd directory, protocol::Open request, std::string program,
                const std::function<void()>& on_wait);
  // Asks the daemon that a session would reach.
  static protocol::Introduced inquire(const protocol::Inquire& request, const std::string& program,
                                      const std::function<void()>& on_wait);
  ~SocketSession() override { shut(); }

  void notify(protocol::Body body) override;
  void wait_connected() override;
  void pause(Deadline& deadline, std::string_view what) override;
  void use_device(int device) override;
  [[nodiscard]] protocol::Reserve reservation(const protocol::Demand& demand) const override;
  [[nodiscard]] double wall_s() const override;

 private:
  struct Pending {
    const protocol::Body* body;
    std::optional<protocol::Message> answer;
  };

  protocol::Message exchange(const protocol::Body& body, Deadline& deadline, std::string_view what) override;
  void disconnect() override;
  void on_new_block(const std::shared_ptr<Block>& block) override { warmer_.add(block); }

  void connect(const std::function<void()>& on_wait);
  void reconnect();
  void serve();
  void serve_once();
  void exchange_messages();
  void drop_link() CKPTD_REQUIRES(mutex_);
  void receive(protocol::Message message) CKPTD_REQUIRES(mutex_);
  void send(std::uint64_t number, protocol::Body body) CKPTD_REQUIRES(mutex_);
  // Returns whether `done`, which runs under the mutex, came true within the period.
  bool wait_a_while(Deadline& deadline, std::string_view what, int period_ms,
                    const std::function<bool()>& done);
  void wake_thread() const;

  const Fd directory_;  // flagged with this process's id while the run is open
  const DirectoryName name_;
  const std::string socket_path_;
  const std::string program_;
  const Fd doorbell_;  // an eventfd that wakes the thread
  SlotWarmer warmer_;

  Mutex mutex_;  // taken before the base class's
  Condition changed_;
  std::optional<Link> link_ CKPTD_GUARDED_BY(mutex_);
  std::map<std::uint64_t, Pending> pending_ CKPTD_GUARDED_BY(mutex_);  // by request number
  std::uint64_t requests_ CKPTD_GUARDED_BY(mutex_) = 0;
  std::string reconnect_failure_ CKPTD_GUARDED_BY(mutex_);
  double reconnect_at_s_ CKPTD_GUARDED_BY(mutex_) = 0;
  std::thread thread_ CKPTD_GUARDED_BY(mutex_);
};

}  // namespace ckptd
