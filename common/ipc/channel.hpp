#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "common/ipc/protocol.hpp"

namespace ckptd {

// The peer closed the connection, or died.
class Disconnected : public Error {
 public:
  Disconnected() : Error(ErrorCode::daemon, "the connection to the daemon was closed") {}
};

// A message came whole, but this process had no room for its descriptors. The channel is still in step.
class DescriptorsLost : public Error {
 public:
  DescriptorsLost();
};

// Frames messages and their descriptors over a stream socket that it does not own. It never blocks.
//
// A frame is "ckpd", then the protocol version, the body's size and the number of descriptors as 32-bit
// integers, then the body. The first eight bytes keep their meaning in every version.
class Channel {
 public:
  explicit Channel(int socket) : socket_(socket) {}

  // Throws when the peer has left too much unread.
  void enqueue(protocol::Message message);
  // Sends what the socket takes. Returns whether all is sent. Throws Disconnected.
  bool flush();
  [[nodiscard]] bool has_backlog() const { return !outgoing_.empty(); }

  // The next whole message, if it has arrived. Throws Disconnected, DescriptorsLost, or Error for what is not
  // this protocol.
  std::optional<protocol::Message> receive();

 private:
  struct Frame {
    std::string bytes;
    std::vector<Fd> fds;
    bool has_lost_fds = false;
  };
  bool fill(std::size_t size);

  int socket_;
  std::deque<Frame> outgoing_;
  std::size_t outgoing_bytes_ = 0;
  Frame incoming_;
};

}  // namespace ckptd
