#include "libclient/session/admin.hpp"

#include <poll.h>

#include "common/ipc/socket.hpp"
#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "libclient/session/link.hpp"
#include "libclient/session/session.hpp"
#include "store/disk/disk.hpp"

namespace ckptd::admin {
namespace {

std::vector<Fd> attached(const std::string& directory) {
  std::vector<Fd> fds;
  if (!directory.empty()) fds.push_back(open_directory(directory));
  return fds;
}

std::string ask(Link& link, protocol::Body request, const std::string& directory = {}) {
  Deadline deadline({.stall_s = kAnswerTimeout_s});
  auto answer = link.call(std::move(request), attached(directory),
                          [&deadline] { deadline.check(0, "the daemon to answer"); });
  return answer_of<protocol::Done>(answer).text;
}

// Waits for as long as the daemon's status shows its writes advancing.
class WriteWatch {
 public:
  explicit WriteWatch(const std::function<void()>& on_wait)
      : deadline_({.stall_s = protocol::ClientConfig().timeout_s, .on_wait = on_wait}) {}

  void operator()() {
    if (monotonic_seconds() - asked_at_s_ > 1) {
      asked_at_s_ = monotonic_seconds();
      try {
        if (const auto now = status()) progress_ = static_cast<std::uint64_t>(now->at("progress").as_int());
      } catch (const Disconnected&) {
        return;  // it is exiting
      }
    }
    deadline_.check(progress_, "the daemon to write");
  }

 private:
  Deadline deadline_;
  double asked_at_s_ = monotonic_seconds();
  std::uint64_t progress_ = 0;
};

}  // namespace

std::optional<Value> status() {
  auto link = Link::connect(daemon_socket_path());
  return link ? std::optional(from_json(ask(*link, protocol::Status{}))) : std::nullopt;
}

void persist(const std::string& directory, const std::function<void()>& on_wait) {
  auto link = Link::connect(daemon_socket_path());
  if (!link) fail(ErrorCode::daemon, "no daemon listens at ", in_quotes(daemon_socket_path()));
  link->call(protocol::Persist{}, attached(directory), WriteWatch(on_wait));
}

void release_ring(const std::string& directory) {
  if (auto link = Link::connect(daemon_socket_path())) ask(*link, protocol::Release{}, directory);
}

bool stop(bool force, const std::function<void()>& on_wait) {
  auto link = Link::connect(daemon_socket_path());
  if (!link) return false;
  WriteWatch watch(on_wait);
  link->call(protocol::Stop{force}, {}, watch);
  for (pollfd entry{link->fd(), POLLRDHUP, 0}; ::poll(&entry, 1, 50) <= 0;) watch();
  return true;
}

}  // namespace ckptd::admin
