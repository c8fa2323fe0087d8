#include "libclient/session/socket_session.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>

#include "common/ipc/socket.hpp"
#include "common/os/scope.hpp"
#include "common/os/system.hpp"

namespace ckptd {
namespace {

// Long enough for a dead node's lease to lapse.
constexpr double kOpenTimeout_s = 120;
// A daemon that was told to stop is not replaced at once, unless a snapshot needs one.
constexpr double kAfterGoodbye_s = 10;

}  // namespace

SocketSession::SocketSession(Fd directory, protocol::Open request, std::string program,
                             const std::function<void()>& on_wait)
    : Session(request, on_wait),
      directory_(std::move(directory)),
      name_(directory_.get(), std::move(request.path)),
      socket_path_(std::filesystem::absolute(daemon_socket_path())),
      program_(std::move(program)),
      doorbell_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!doorbell_) fail_errno("cannot create an eventfd");
  connect(on_wait);
  thread_ = start_thread([this] { serve(); });
  set_flag(directory_.get(), ::getpid(), true);
}

protocol::Introduced SocketSession::inquire(const protocol::Inquire& request, const std::string& program,
                                            const std::function<void()>& on_wait) {
  const std::string socket_path = std::filesystem::absolute(daemon_socket_path());
  Deadline deadline({.stall_s = kAnswerTimeout_s, .on_wait = on_wait});
  const auto check = [&] { deadline.check(0, cat("the daemon at ", in_quotes(socket_path))); };
  for (;; ::poll(nullptr, 0, 100)) {
    try {
      auto answer = Link::connect_or_start(socket_path, program, deadline).call(request, {}, check);
      return answer_of<protocol::Introduced>(answer);
    } catch (const Disconnected&) {
      check();
    }
  }
}

void SocketSession::connect(const std::function<void()>& on_wait) {
  Deadline overall({.stall_s = kOpenTimeout_s, .on_wait = on_wait});
  for (protocol::Retry retry{"the daemon keeps closing the connection"};; ::poll(nullptr, 0, 100)) {
    auto [request, fds] = opening();
    request.path = name_.current();
    request.seen = retry.seen;
    overall.check(retry.seen.progress, cat("the run in ", in_quotes(request.path), ", since ", retry.why));
    Deadline deadline({.stall_s = kAnswerTimeout_s, .on_wait = on_wait});
    Link link = Link::connect_or_start(socket_path_, program_, deadline);
    Fd pidfd = open_own_pidfd();
    request.has_pidfd = static_cast<bool>(pidfd);
    if (pidfd) fds.insert(fds.begin(), std::move(pidfd));
    fds.insert(fds.begin(), duplicate(directory_.get()));
    protocol::Message answer;
    try {
      answer = link.call(request, std::move(fds), [&] {
        deadline.check(link.events(), cat("the daemon at ", in_quotes(socket_path_)));
      });
    } catch (const Disconnected&) {
      continue;
    }
    if (const auto* again = std::get_if<protocol::Retry>(&answer.body)) {
      retry = *again;
      continue;
    }
    const Lock lock(mutex_);
    on_opened(answer);
    link_ = std::move(link);
    reconnect_failure_.clear();
    for (const auto& [number, pending] : pending_) {
      if (!pending.answer) send(number, *pending.body);
    }
    changed_.notify_all();
    return;
  }
}

void SocketSession::reconnect() {
  try {
    connect([this] { check(); });
  } catch (const std::exception&) {
    const protocol::Failure failure = protocol::failure_from(std::current_exception());
    const Lock lock(mutex_);
    reconnect_failure_ = failure.message;
    reconnect_at_s_ = monotonic_seconds() + 1;
    on_reconnect_failed(failure);
    changed_.notify_all();
  }
}

void SocketSession::serve() {
  while (!has_ended()) {
    try {
      serve_once();
    } catch (const std::bad_alloc&) {
      // A message may be half read. A new connection starts clean, and gets the run back.
      ::poll(nullptr, 0, 100);
      const Lock lock(mutex_);
      drop_link();
    }
  }
}

void SocketSession::serve_once() {
  Lock lock(mutex_);
  const bool connected = link_.has_value();
  const bool wants_daemon = !connected && monotonic_seconds() >= reconnect_at_s_;
  const auto events =
      static_cast<short>(connected && link_->channel().has_backlog() ? POLLIN | POLLOUT : POLLIN);
  std::array<pollfd, 2> watched{{{doorbell_.get(), POLLIN, 0}, {connected ? link_->fd() : -1, events, 0}}};
  lock.unlock();

  ::poll(watched.data(), watched.size(), wants_daemon || warmer_.has_work() ? 0 : connected ? -1 : 100);
  eventfd_t rings = 0;
  ::eventfd_read(doorbell_.get(), &rings);
  if (wants_daemon) reconnect();
  exchange_messages();
  warmer_.work(ring().blocks());
}

void SocketSession::exchange_messages() {
  const Lock lock(mutex_);
  if (!link_) return;
  try {
    while (auto message = link_->channel().receive()) receive(std::move(*message));
    link_->channel().flush();
  } catch (const Disconnected&) {
    link_.reset();
  } catch (const DescriptorsLost& error) {
    on_ring_missed(error);  // no other message has any
    wake_thread();
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception&) {
    end(protocol::failure_from(std::current_exception()));
  }
  changed_.notify_all();
}

void SocketSession::receive(protocol::Message message) {
  on_message(message);
  if (message.request != 0) {
    if (const auto found = pending_.find(message.request); found != pending_.end())
      found->second.answer = std::move(message);
  } else if (std::holds_alternative<protocol::Goodbye>(message.body)) {
    const auto held = snapshots();
    const bool all_durable = held.empty() || (held.back().state.durable && !held.back().state.owed);
    if (all_durable && pending_.empty()) reconnect_at_s_ = monotonic_seconds() + kAfterGoodbye_s;
    throw Disconnected();  // it holds no later snapshot, though its socket may stay open a while
  }
}

void SocketSession::use_device(int device) {
  if (warmer_.use_device(device)) wake_thread();
}

protocol::Reserve SocketSession::reservation(const protocol::Demand& demand) const {
  return {demand, warmer_.numa_node()};
}

double SocketSession::wall_s() const { return wall_seconds(); }

void SocketSession::wake_thread() const { ::eventfd_write(doorbell_.get(), 1); }

void SocketSession::send(std::uint64_t number, protocol::Body body) {
  if (!link_) return;
  link_->channel().enqueue({number, std::move(body)});
  try {
    if (!link_->channel().flush()) wake_thread();
  } catch (const Disconnected&) {
    wake_thread();
  }
}

void SocketSession::notify(protocol::Body body) {
  const Lock lock(mutex_);
  if (link_ && !link_->channel().has_backlog()) send(++requests_, std::move(body));
}

bool SocketSession::wait_a_while(Deadline& deadline, std::string_view what, int period_ms,
                                 const std::function<bool()>& done) {
  Lock lock(mutex_);
  if (done()) return true;
  check();
  if (!link_ && reconnect_failure_.empty() && std::exchange(reconnect_at_s_, 0) != 0) wake_thread();
  const std::string waiting_for =
      reconnect_failure_.empty() ? std::string(what) : cat("a new daemon (", reconnect_failure_, ")");
  if (changed_.wait_for(mutex_, std::chrono::milliseconds(period_ms), done)) return true;
  lock.unlock();
  deadline.check(control()->progress, waiting_for);  // the caller's hook may call back in
  return false;
}

void SocketSession::pause(Deadline& deadline, std::string_view what) {
  wait_a_while(deadline, what, 1, [] { return false; });
}

void SocketSession::wait_connected() {
  const auto is_connected = [this] {
    mutex_.assume_held();
    return link_.has_value();
  };
  for (Deadline waiting = deadline(); !wait_a_while(waiting, "a new daemon", 50, is_connected);) {
  }
}

protocol::Message SocketSession::exchange(const protocol::Body& body, Deadline& deadline,
                                          std::string_view what) {
  Lock lock(mutex_);
  send(++requests_, body);
  const auto entry = pending_.emplace(requests_, Pending{&body}).first;
  lock.unlock();
  const AtScopeExit forget([&] {
    const Lock again(mutex_);
    pending_.erase(entry);
  });
  while (!wait_a_while(deadline, what, 50, [&entry] { return entry->second.answer.has_value(); })) {
  }
  return std::move(*entry->second.answer);
}

void SocketSession::disconnect() {
  Lock lock(mutex_);
  std::thread thread = std::move(thread_);
  lock.unlock();
  changed_.notify_all();
  wake_thread();
  if (thread.joinable()) thread.join();
  set_flag(directory_.get(), ::getpid(), false);
  lock.lock();
  drop_link();
}

void SocketSession::drop_link() {
  if (link_) ::shutdown(link_->fd(), SHUT_RDWR);  // a forked child may hold the socket too
  link_.reset();
}

}  // namespace ckptd
