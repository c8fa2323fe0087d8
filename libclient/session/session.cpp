#include "libclient/session/session.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "common/ipc/socket.hpp"
#include "common/os/system.hpp"
#include "libclient/cuda/driver.hpp"
#include "libclient/session/copy.hpp"

namespace ckptd {
namespace {

// Long enough for a dead node's lease to lapse.
constexpr double kOpenTimeout_s = 120;
// A daemon that was told to stop is not replaced at once, unless a snapshot needs one.
constexpr double kAfterGoodbye_s = 10;

}  // namespace

Session::Session(Fd directory, protocol::Open request, std::string program, std::function<void()> on_wait)
    : directory_(std::move(directory)),
      socket_path_(std::filesystem::absolute(daemon_socket_path())),
      program_(std::move(program)),
      on_wait_(std::move(on_wait)),
      doorbell_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      open_(std::move(request)) {
  if (!doorbell_) fail_errno("cannot create an eventfd");
  opened_ = handshake(on_wait_);
  thread_ = start_thread([this] { serve(); });
}

protocol::Opened Session::handshake(const std::function<void()>& on_wait) {
  std::unique_lock lock(mutex_);
  protocol::Open request = open_;
  lock.unlock();
  Deadline overall({.stall_s = kOpenTimeout_s, .on_wait = on_wait});
  for (std::string why = "the daemon keeps closing the connection";; ::poll(nullptr, 0, 100)) {
    overall.check(request.seen.progress, cat("the run in ", in_quotes(request.path), ", since ", why));
    Deadline deadline({.stall_s = kAnswerTimeout_s, .on_wait = on_wait});
    Link link = Link::connect_or_start(socket_path_, program_, deadline);
    std::vector<Fd> fds;
    fds.push_back(duplicate(directory_.get()));
    if (Fd pidfd = open_own_pidfd()) fds.push_back(std::move(pidfd));
    request.has_pidfd = fds.size() == 2;
    for (const auto& slot : ring().slots) fds.push_back(duplicate(slot->memory().fd()));
    protocol::Message answer;
    try {
      answer = link.call(request, std::move(fds), [&] {
        deadline.check(link.events(), cat("the daemon at ", in_quotes(socket_path_)));
      });
    } catch (const Disconnected&) {
      continue;
    }
    if (const auto* retry = std::get_if<protocol::Retry>(&answer.body)) {
      why = retry->why;
      request.seen = retry->seen;
      continue;
    }
    protocol::Opened opened = answer_of<protocol::Opened>(answer);
    if (answer.fds.empty()) fail(ErrorCode::daemon, "the daemon sent no control page");
    auto control = std::make_shared<SharedMemory>(std::move(answer.fds.front()));
    answer.fds.erase(answer.fds.begin());

    lock.lock();
    control_ = std::move(control);
    set_slots(std::move(answer.fds));
    ring_.granted_slots = 0;
    open_.resume = opened.attempt;
    link_ = std::move(link);
    reconnect_failure_.clear();
    for (const auto& [number, pending] : pending_) {
      if (!pending.answer) send_locked(number, *pending.body);
    }
    changed_.notify_all();
    return opened;
  }
}

void Session::set_slots(std::vector<Fd> fds) {
  std::vector<std::shared_ptr<Slot>> slots;
  for (Fd& fd : fds) {
    const std::uint64_t inode = inode_of(fd.get());
    const auto known = std::find_if(ring_.slots.begin(), ring_.slots.end(),
                                    [inode](const auto& slot) { return slot->memory().inode() == inode; });
    if (known != ring_.slots.end()) {
      slots.push_back(*known);
      continue;
    }
    slots.push_back(ClientSlot::map(std::move(fd)));
    // A restore will want the newest snapshot first.
    const auto first = unmapped_.empty() ? nullptr : unmapped_.front().first.lock();
    const bool newer = first && slots.back()->state().sequence > first->state().sequence;
    unmapped_.emplace(newer ? unmapped_.begin() : unmapped_.end(), slots.back(), 0);
    pinning_ = device_.has_value();
  }
  ring_.slots = std::move(slots);
}

void Session::serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (ended_) return;
    const bool connected = link_.has_value();
    const bool wants_daemon = !connected && monotonic_seconds() >= reconnect_at_s_;
    const auto events =
        static_cast<short>(connected && link_->channel().has_backlog() ? POLLIN | POLLOUT : POLLIN);
    std::array<pollfd, 2> watched{{{doorbell_.get(), POLLIN, 0}, {connected ? link_->fd() : -1, events, 0}}};
    const int timeout_ms = wants_daemon || !unmapped_.empty() || pinning_ ? 0 : connected ? -1 : 100;
    lock.unlock();

    ::poll(watched.data(), watched.size(), timeout_ms);
    eventfd_t rings = 0;
    ::eventfd_read(doorbell_.get(), &rings);
    if (wants_daemon) reconnect();
    exchange_messages();
    map_ahead();
    pin_ahead();
  }
}

void Session::exchange_messages() {
  const std::lock_guard lock(mutex_);
  if (!link_) return;
  try {
    while (auto message = link_->channel().receive()) handle(std::move(*message));
    link_->channel().flush();
  } catch (const Disconnected&) {
    link_.reset();
  } catch (const std::exception&) {
    if (!ended_) ended_ = protocol::failure_from(std::current_exception());
  }
  changed_.notify_all();
}

void Session::reconnect() {
  try {
    handshake([this] { check(); });
  } catch (const std::exception&) {
    const protocol::Failure failure = protocol::failure_from(std::current_exception());
    const std::lock_guard lock(mutex_);
    reconnect_failure_ = failure.message;
    reconnect_at_s_ = monotonic_seconds() + 1;
    const bool final = failure.code == ErrorCode::busy || failure.code == ErrorCode::not_found;
    if (final && !ended_) ended_ = failure;
    changed_.notify_all();
  }
}

void Session::handle(protocol::Message message) {
  using namespace protocol;
  if (const auto* begun = std::get_if<Begun>(&message.body)) open_.resume = begun->attempt;
  if (message.request != 0) {
    if (const auto found = pending_.find(message.request); found != pending_.end())
      found->second.answer = std::move(message);
  } else if (const auto* ring = std::get_if<Ring>(&message.body)) {
    set_slots(std::move(message.fds));
    ring_.granted_slots = ring->granted_slots;
    ring_.slot_bytes = ring->slot_bytes;
    ring_failure_ = ring->error;
  } else if (auto* committed = std::get_if<Committed>(&message.body)) {
    if (write_failure_ && write_failure_->sequence == committed->sequence) write_failure_.reset();
    const auto found = tickets_.find(committed->sequence);
    if (const auto ticket = found != tickets_.end() ? found->second.lock() : nullptr)
      ticket->committed = std::move(*committed);
  } else if (auto* failed = std::get_if<WriteFailed>(&message.body)) {
    write_failure_ = std::move(*failed);
  } else if (const auto* failure = std::get_if<Failure>(&message.body)) {
    if (failure->code == ErrorCode::busy && !ended_) ended_ = *failure;
  } else if (std::holds_alternative<Goodbye>(message.body)) {
    const auto snapshots = ready_slots(ring_.slots);
    const bool all_durable =
        snapshots.empty() || (snapshots.back().state.durable && !snapshots.back().state.owed);
    if (all_durable && pending_.empty()) reconnect_at_s_ = monotonic_seconds() + kAfterGoodbye_s;
    throw Disconnected();  // it holds no later snapshot, though its socket may stay open a while
  }
}

// A little at a time, so that messages are not kept waiting.
void Session::map_ahead() {
  constexpr std::uint64_t kStride = 16 * kMiB;
  std::unique_lock lock(mutex_);
  if (unmapped_.empty()) return;
  const auto slot = unmapped_.front().first.lock();
  const std::uint64_t offset = std::exchange(unmapped_.front().second, unmapped_.front().second + kStride);
  // Touching a retired slot would give it pages again.
  const std::uint64_t size =
      slot && slot->state().phase != Phase::retired ? slot->memory().bytes().size() : 0;
  if (offset + kStride >= size) unmapped_.erase(unmapped_.begin());
  lock.unlock();
  if (offset < size) slot->memory().map_pages(offset, std::min(kStride, size - offset));
}

void Session::pin_ahead() {
  std::unique_lock lock(mutex_);
  if (!unmapped_.empty() || !std::exchange(pinning_, false)) return;
  const auto slots = ring_.slots;
  const int device = device_.value_or(0);
  lock.unlock();
  try {
    const bool pinned = std::any_of(slots.begin(), slots.end(), [device](const auto& slot) {
      return slot->state().phase != Phase::retired && static_cast<ClientSlot&>(*slot).pins.pin_next(device);
    });
    lock.lock();
    pinning_ = pinning_ || pinned;
    lock.unlock();  // before a slot may be unpinned with its last owner
  } catch (const Error&) {
    return;  // the next copy meets the same fault, and reports it
  }
}

void Session::use_device(int device) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(device_, device) == device) return;
  if (const numa::Node node = numa::node_of_device(cuda::bus_id(device))) node_ = node;
  pinning_ = true;
  nudge();
}

protocol::Reserve Session::reservation(std::uint64_t slot_bytes) const {
  const std::lock_guard lock(mutex_);
  return {slot_bytes, node_};
}

void Session::nudge() const { ::eventfd_write(doorbell_.get(), 1); }

void Session::send_locked(std::uint64_t number, protocol::Body body) {
  if (!link_) return;
  link_->channel().enqueue({number, std::move(body)});
  try {
    if (!link_->channel().flush()) nudge();
  } catch (const Disconnected&) {
    nudge();
  }
}

void Session::notify(protocol::Body body) {
  const std::lock_guard lock(mutex_);
  if (link_ && !link_->channel().has_backlog()) send_locked(++requests_, std::move(body));
}

Deadline Session::deadline(std::optional<double> timeout_s) const {
  return Deadline({opened_.config.timeout_s, timeout_s, on_wait_, explain_stall});
}

void Session::wait_locked(std::unique_lock<std::mutex>& lock, Deadline& deadline, std::string_view what,
                          int period_ms, const std::function<bool()>& done) {
  if (ended_) throw_error(ended_->code, ended_->message);
  if (!link_ && reconnect_failure_.empty() && std::exchange(reconnect_at_s_, 0) != 0) nudge();
  const std::uint64_t progress = control_page(*control_).progress;
  const std::string waiting_for =
      reconnect_failure_.empty() ? std::string(what) : cat("a new daemon (", reconnect_failure_, ")");
  if (changed_.wait_for(lock, std::chrono::milliseconds(period_ms), done)) return;
  lock.unlock();
  deadline.check(progress, waiting_for);  // the caller's hook may call back in
  lock.lock();
}

void Session::pause(Deadline& deadline, std::string_view what) {
  std::unique_lock lock(mutex_);
  wait_locked(lock, deadline, what, 1, [] { return false; });
}

void Session::wait_connected() {
  std::unique_lock lock(mutex_);
  if (link_) return;
  for (Deadline waiting = deadline(); !link_;)
    wait_locked(lock, waiting, "a new daemon", 50, [this] { return link_.has_value(); });
}

protocol::Message Session::request(const protocol::Body& body, std::string_view what,
                                   std::optional<double> timeout_s) {
  Deadline waiting = deadline(timeout_s);
  std::unique_lock lock(mutex_);
  const auto entry = pending_.emplace(++requests_, Pending{&body}).first;
  try {
    send_locked(entry->first, body);
    const auto answered = [&entry] { return entry->second.answer.has_value(); };
    while (!answered()) wait_locked(lock, waiting, what, 50, answered);
  } catch (...) {
    if (!lock.owns_lock()) lock.lock();
    pending_.erase(entry);
    throw;
  }
  protocol::Message answer = std::move(*entry->second.answer);
  pending_.erase(entry);
  if (const auto* failure = std::get_if<protocol::Failure>(&answer.body)) {
    if (std::holds_alternative<protocol::Flush>(body)) write_failure_.reset();
    throw_error(failure->code, failure->message);
  }
  return answer;
}

protocol::AttemptKey Session::attempt() const {
  const std::lock_guard lock(mutex_);
  return open_.resume.value_or(protocol::AttemptKey{});
}

RingView Session::ring() const {
  const std::lock_guard lock(mutex_);
  return ring_;
}

std::shared_ptr<SharedMemory> Session::control() const {
  const std::lock_guard lock(mutex_);
  return control_;
}

void Session::track(const std::shared_ptr<Ticket>& ticket) {
  const std::lock_guard lock(mutex_);
  tickets_[ticket->sequence] = ticket;
  if (tickets_.size() < prune_tickets_at_) return;
  std::erase_if(tickets_, [](const auto& item) { return item.second.expired(); });
  prune_tickets_at_ = 2 * tickets_.size() + limits::kSlots;
}

std::optional<protocol::Committed> Session::committed(const Ticket& ticket) const {
  const std::lock_guard lock(mutex_);
  return ticket.committed;
}

void Session::raise_write_failure() {
  const std::lock_guard lock(mutex_);
  if (const auto failed = std::exchange(write_failure_, std::nullopt))
    throw_error(failed->failure.code, failed->failure.message);
}

void Session::raise_ring_failure() {
  const std::lock_guard lock(mutex_);
  if (!ring_failure_.empty()) throw_error(ErrorCode::out_of_memory, std::exchange(ring_failure_, {}));
}

void Session::check() const {
  const std::lock_guard lock(mutex_);
  if (ended_) throw_error(ended_->code, ended_->message);
}

void Session::shut() {
  std::unique_lock lock(mutex_);
  ended_ = {ErrorCode::invalid_argument, "the run is closed"};
  std::thread thread = std::move(thread_);
  lock.unlock();
  changed_.notify_all();
  nudge();
  if (thread.joinable()) thread.join();
  lock.lock();
  if (link_) ::shutdown(link_->fd(), SHUT_RDWR);  // a forked child may hold the socket too
  link_.reset();
  ring_ = {};
}

}  // namespace ckptd
