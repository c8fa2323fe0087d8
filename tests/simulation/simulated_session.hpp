#pragma once

#include <deque>

#include "daemon/core/node/node.hpp"
#include "libclient/session/session.hpp"
#include "tests/simulation/rank_thread.hpp"
#include "tests/simulation/volume.hpp"

namespace ckptd::test {

// The real daemon core, whose background work waits in a queue.
struct SimulatedDaemon {
  std::shared_ptr<Volume::Process> process;
  std::optional<Node> node;
  std::deque<std::pair<Work, Completion>> queue;
};

// Hands a client's messages straight to the daemon of its node.
class SimulatedSession final : public Session {
 public:
  struct Surroundings {
    const std::unique_ptr<SimulatedDaemon>& daemon;  // whichever serves the node now
    const double& now_s;
    std::function<void(const protocol::Committed&)> on_committed;
    std::vector<SimulatedSession*>& registered;  // has it while it lives
  };

  // Returns once the run is open.
  SimulatedSession(protocol::Open request, Surroundings surroundings);
  ~SimulatedSession() override;

  // What the real session's thread does: it connects again when the daemon has died.
  void advance();
  // As the kernel does for a process that dies.
  void hang_up();

  void notify(protocol::Body body) override;
  void wait_connected() override;
  void pause(Deadline& deadline, std::string_view what) override;
  void use_device(int /*device*/) override {}
  [[nodiscard]] protocol::Reserve reservation(const protocol::Demand& demand) const override {
    return {demand};
  }
  [[nodiscard]] double wall_s() const override { return around_.now_s; }

 private:
  enum class Stage : std::uint8_t { disconnected, opening, open, dead };
  struct Connection;

  protocol::Message exchange(const protocol::Body& body, Deadline& deadline, std::string_view what) override;
  void disconnect() override { hang_up(); }
  void on_new_block(const std::shared_ptr<Block>& /*block*/) override {}

  [[nodiscard]] bool is_connected() const { return stage_ == Stage::open && !process_->dead; }
  void send(protocol::Message message);
  void receive(protocol::Message message);
  void close_connection();

  Surroundings around_;
  Stage stage_ = Stage::disconnected;
  std::shared_ptr<Connection> connection_;
  std::shared_ptr<Volume::Process> process_;  // of the daemon at its other end
  double connect_at_s_ = 0;
  protocol::Sighting seen_;
  std::uint64_t requests_ = 0;
  std::map<std::uint64_t, std::optional<protocol::Message>> answers_;  // by request
};

}  // namespace ckptd::test
