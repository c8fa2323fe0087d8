#pragma once

// Reaching the daemon, and waiting for it.

#include <functional>
#include <optional>
#include <string>

#include "common/ipc/channel.hpp"
#include "libclient/session/deadline.hpp"

namespace ckptd {

// For an answer that needs no long write.
inline constexpr double kAnswerTimeout_s = 30;

class Link {
 public:
  // Empty when no daemon listens.
  static std::optional<Link> connect(const std::string& socket_path);
  // `program` is the daemon to start, or empty to look for it.
  static Link connect_or_start(const std::string& socket_path, const std::string& program,
                               Deadline& deadline);

  // Sends a request and waits for its answer, calling `waiting` meanwhile. Throws a Failure as an Error.
  protocol::Message call(protocol::Body body, std::vector<Fd> fds, const std::function<void()>& waiting);

  // Those that `call` has passed over.
  [[nodiscard]] std::uint64_t events() const { return events_; }
  [[nodiscard]] int fd() const { return socket_.get(); }
  Channel& channel() { return channel_; }

 private:
  explicit Link(Fd socket) : socket_(std::move(socket)), channel_(socket_.get()) {}
  Fd socket_;
  Channel channel_;
  std::uint64_t events_ = 0;
};

}  // namespace ckptd
