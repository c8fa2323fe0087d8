#include "common/ipc/channel.hpp"

#include <sys/socket.h>

#include <array>
#include <cstring>

#include "common/os/limits.hpp"
#include "common/os/text.hpp"

namespace ckptd {
namespace {

constexpr std::array<char, 4> kMagic{'c', 'k', 'p', 'd'};
constexpr std::size_t kMaxFds = limits::kSlots + limits::kSegments + 2;
constexpr std::size_t kMaxBacklogBytes = 16 * kMiB;
constexpr std::size_t kMaxBacklogFrames = 1024;

struct FrameHeader {
  std::array<char, 4> magic;
  std::uint32_t version;
  std::uint32_t body_bytes;
  std::uint32_t fds;
};

struct alignas(cmsghdr) FdBuffer {
  std::array<char, CMSG_SPACE(kMaxFds * sizeof(int))> bytes{};
};

// Also for the kernel's lack of memory, or of room for descriptors in flight, which passes.
bool would_block() {
  return errno == EAGAIN || errno == EINTR || errno == ENOMEM || errno == ENOBUFS || errno == ETOOMANYREFS;
}

}  // namespace

DescriptorsLost::DescriptorsLost()
    : Error(ErrorCode::io,
            SystemError(EMFILE, "cannot take the descriptors that came with a message").what()) {}

protocol::Failure protocol::failure_from(const std::exception_ptr& error) {
  constexpr std::size_t kMessageBytes = 16 * kKiB;
  try {
    std::rethrow_exception(error);
  } catch (const Error& known) {
    return {known.code(), shortened(known.what(), kMessageBytes)};
  } catch (const std::bad_alloc&) {
    return {ErrorCode::out_of_memory, "the daemon ran out of memory" + cure_for(ENOMEM)};
  } catch (const std::exception& other) {
    return {ErrorCode::daemon, other.what()};
  }
}

void Channel::enqueue(protocol::Message message) {
  const std::string body = encode(message);
  if (body.size() > limits::kMessageBytes || message.fds.size() > kMaxFds) {
    fail(ErrorCode::invalid_argument, "a message of ", format_bytes(body.size()), " is too large to send");
  }
  if (outgoing_bytes_ > kMaxBacklogBytes || outgoing_.size() > kMaxBacklogFrames) {
    fail(ErrorCode::daemon, "the other end of the socket has stopped reading");
  }
  const FrameHeader header{kMagic, protocol::kVersion, static_cast<std::uint32_t>(body.size()),
                           static_cast<std::uint32_t>(message.fds.size())};
  outgoing_.push_back(
      {std::string(reinterpret_cast<const char*>(&header), sizeof header) + body, std::move(message.fds)});
  outgoing_bytes_ += outgoing_.back().bytes.size();
}

bool Channel::flush() {
  while (!outgoing_.empty()) {
    Frame& frame = outgoing_.front();
    iovec data{frame.bytes.data(), frame.bytes.size()};
    msghdr header{};
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    FdBuffer buffer;
    if (!frame.fds.empty()) {
      header.msg_control = buffer.bytes.data();
      header.msg_controllen = CMSG_SPACE(frame.fds.size() * sizeof(int));
      cmsghdr* control = CMSG_FIRSTHDR(&header);
      control->cmsg_level = SOL_SOCKET;
      control->cmsg_type = SCM_RIGHTS;
      control->cmsg_len = CMSG_LEN(frame.fds.size() * sizeof(int));
      for (std::size_t i = 0; i < frame.fds.size(); ++i) {
        const int fd = frame.fds[i].get();
        std::memcpy(CMSG_DATA(control) + i * sizeof fd, &fd, sizeof fd);
      }
    }
    const ssize_t sent = ::sendmsg(socket_, &header, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0 && would_block()) return false;
    if (sent < 0) throw Disconnected();
    frame.fds.clear();
    frame.bytes.erase(0, static_cast<std::size_t>(sent));
    outgoing_bytes_ -= static_cast<std::size_t>(sent);
    if (frame.bytes.empty()) outgoing_.pop_front();
  }
  return true;
}

// Reads until the incoming frame has `size` bytes. Never reading beyond a frame keeps descriptors with
// theirs.
bool Channel::fill(std::size_t size) {
  while (incoming_.bytes.size() < size) {
    std::array<char, 16 * kKiB> bytes;
    iovec data{bytes.data(), std::min(bytes.size(), size - incoming_.bytes.size())};
    FdBuffer buffer;
    msghdr header{};
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = buffer.bytes.data();
    header.msg_controllen = buffer.bytes.size();
    const ssize_t count = ::recvmsg(socket_, &header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    if (count < 0 && would_block()) return false;
    if (count <= 0) throw Disconnected();
    for (cmsghdr* control = CMSG_FIRSTHDR(&header); control != nullptr;
         control = CMSG_NXTHDR(&header, control)) {
      if (control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS) continue;
      for (std::size_t at = 0; at < control->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
        int fd = -1;
        std::memcpy(&fd, CMSG_DATA(control) + at, sizeof fd);
        incoming_.fds.emplace_back(fd);
      }
    }
    if (incoming_.fds.size() > kMaxFds)
      fail(ErrorCode::daemon, "received a message with too many descriptors");
    if ((header.msg_flags & MSG_CTRUNC) != 0) incoming_.has_lost_fds = true;
    incoming_.bytes.append(bytes.data(), static_cast<std::size_t>(count));
  }
  return true;
}

std::optional<protocol::Message> Channel::receive() {
  if (!fill(kMagic.size())) return std::nullopt;
  if (std::memcmp(incoming_.bytes.data(), kMagic.data(), kMagic.size()) != 0) {
    fail(ErrorCode::daemon, "received bytes that are not ckptd's protocol");
  }
  FrameHeader header{};
  if (!fill(offsetof(FrameHeader, body_bytes))) return std::nullopt;
  std::memcpy(&header, incoming_.bytes.data(), offsetof(FrameHeader, body_bytes));
  if (header.version != protocol::kVersion) {
    fail(ErrorCode::daemon, "the other end speaks protocol version ", header.version,
         " and this one version ", protocol::kVersion,
         ". Use a daemon of the client's release: stop this one, or set CKPTD_SOCKET to a new path");
  }
  if (!fill(sizeof header)) return std::nullopt;
  std::memcpy(&header, incoming_.bytes.data(), sizeof header);
  if (header.body_bytes > limits::kMessageBytes) {
    fail(ErrorCode::daemon, "received a message of ", format_bytes(header.body_bytes),
         ", which is over the limit");
  }
  if (!fill(sizeof header + header.body_bytes)) return std::nullopt;
  Frame frame = std::exchange(incoming_, {});
  if (frame.has_lost_fds) throw DescriptorsLost();
  try {
    if (frame.fds.size() != header.fds) fail(ErrorCode::corrupt, "its descriptors are missing");
    auto message = decode<protocol::Message>(std::string_view(frame.bytes).substr(sizeof header));
    message.fds = std::move(frame.fds);
    return message;
  } catch (const CorruptCheckpoint& error) {
    fail(ErrorCode::daemon, "received a malformed message: ", error.what());
  }
}

}  // namespace ckptd
