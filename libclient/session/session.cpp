#include "libclient/session/session.hpp"

#include <algorithm>

#include "common/os/system.hpp"
#include "libclient/session/copy.hpp"

namespace ckptd {

std::pair<protocol::Open, std::vector<Fd>> Session::opening() const {
  const Lock lock(mutex_);
  std::vector<Fd> slots;
  slots.reserve(ring_.slots.size());
  for (const auto& slot : ring_.slots) slots.push_back(duplicate(slot->memory().fd()));
  return {open_, std::move(slots)};
}

void Session::on_opened(protocol::Message& answer) {
  const auto& opened = answer_of<protocol::Opened>(answer);
  if (answer.fds.empty()) fail(ErrorCode::daemon, "the daemon sent no control page");
  auto control = std::make_shared<SharedMemory>(std::move(answer.fds.front()));
  answer.fds.erase(answer.fds.begin());

  Lock lock(mutex_);
  if (!control_) opened_ = opened;
  control_ = std::move(control);
  const auto added = set_slots(std::move(answer.fds));
  ring_.granted_slots = 0;
  open_.resume = opened.attempt;
  lock.unlock();
  for (const auto& slot : added) on_new_slot(slot);
}

// Returns those that are new.
std::vector<std::shared_ptr<Slot>> Session::set_slots(std::vector<Fd> fds) {
  std::vector<std::shared_ptr<Slot>> slots;
  std::vector<std::shared_ptr<Slot>> added;
  for (Fd& fd : fds) {
    const std::uint64_t inode = inode_of(fd.get());
    const auto known = std::find_if(ring_.slots.begin(), ring_.slots.end(),
                                    [inode](const auto& slot) { return slot->memory().inode() == inode; });
    slots.push_back(known != ring_.slots.end() ? *known : added.emplace_back(ClientSlot::map(std::move(fd))));
  }
  ring_.slots = std::move(slots);
  return added;
}

void Session::on_message(protocol::Message& message) {
  using namespace protocol;
  Lock lock(mutex_);
  if (const auto* begun = std::get_if<Begun>(&message.body)) open_.resume = begun->attempt;
  if (message.request != 0) return;
  if (const auto* ring = std::get_if<Ring>(&message.body)) {
    std::vector<std::shared_ptr<Slot>> added;
    try {
      if (ring->error.empty() || !message.fds.empty()) added = set_slots(std::move(message.fds));
    } catch (const SystemError& error) {
      lock.unlock();
      return on_ring_missed(error);
    }
    ring_.granted_slots = ring->granted_slots;
    ring_.slot_bytes = ring->slot_bytes;
    ring_failure_.reset();
    if (!ring->error.empty()) ring_failure_ = {ErrorCode::out_of_memory, ring->error};
    lock.unlock();
    for (const auto& slot : added) on_new_slot(slot);
  } else if (const auto* committed = std::get_if<Committed>(&message.body)) {
    if (write_failure_ && write_failure_->sequence == committed->sequence) write_failure_.reset();
    const auto found = tickets_.find(committed->sequence);
    if (const auto ticket = found != tickets_.end() ? found->second.lock() : nullptr)
      ticket->committed = *committed;
  } else if (const auto* failed = std::get_if<WriteFailed>(&message.body)) {
    write_failure_ = *failed;
  } else if (const auto* failure = std::get_if<Failure>(&message.body)) {
    if (failure->code == ErrorCode::busy && !ended_) ended_ = *failure;
  }
}

void Session::on_ring_missed(const Error& error) {
  const Lock lock(mutex_);
  ring_.granted_slots = 0;
  ring_failure_ = {error.code(), cat("the trainer cannot take its ring: ", error.what())};
}

void Session::on_reconnect_failed(const protocol::Failure& failure) {
  const bool run_is_lost = failure.code == ErrorCode::busy || failure.code == ErrorCode::not_found;
  if (run_is_lost) end(failure);
}

void Session::end(const protocol::Failure& failure) {
  const Lock lock(mutex_);
  if (!ended_) ended_ = failure;
}

bool Session::has_ended() const {
  const Lock lock(mutex_);
  return ended_.has_value();
}

protocol::Message Session::request(const protocol::Body& body, std::string_view what,
                                   std::optional<double> timeout_s) {
  Deadline waiting = deadline(timeout_s);
  protocol::Message answer = exchange(body, waiting, what);
  const auto* failure = std::get_if<protocol::Failure>(&answer.body);
  if (failure == nullptr) return answer;
  const Lock lock(mutex_);
  if (std::holds_alternative<protocol::Flush>(body)) write_failure_.reset();  // this is the same news
  throw_error(failure->code, failure->message);
}

Deadline Session::deadline(std::optional<double> timeout_s) const {
  return Deadline({opened_.config.timeout_s, timeout_s, on_wait_, explain_stall});
}

protocol::AttemptKey Session::attempt() const {
  const Lock lock(mutex_);
  return open_.resume.value_or(protocol::AttemptKey{});
}

RingView Session::ring() const {
  const Lock lock(mutex_);
  return ring_;
}

std::optional<SlotView> Session::find_snapshot(std::uint64_t sequence) const {
  for (const auto& slot : ring().slots) {
    if (const SlotState state = slot->state(); state.holds(sequence)) return SlotView{slot, state};
  }
  return std::nullopt;
}

bool Session::owe(std::uint64_t sequence, Cause cause, bool protect) {
  const auto view = find_snapshot(sequence);
  return view && view->slot->owe(sequence, cause, protect);
}

std::shared_ptr<ControlPage> Session::control() const {
  const Lock lock(mutex_);
  return {control_, &control_page(*control_)};
}

void Session::track(const std::shared_ptr<Ticket>& ticket) {
  const Lock lock(mutex_);
  tickets_[ticket->sequence] = ticket;
  if (tickets_.size() < prune_tickets_at_) return;
  std::erase_if(tickets_, [](const auto& item) { return item.second.expired(); });
  prune_tickets_at_ = 2 * tickets_.size() + limits::kSlots;
}

std::optional<protocol::Committed> Session::committed(const Ticket& ticket) const {
  const Lock lock(mutex_);
  return ticket.committed;
}

void Session::raise_write_failure() {
  const Lock lock(mutex_);
  if (const auto failed = std::exchange(write_failure_, std::nullopt))
    throw_error(failed->failure.code, failed->failure.message);
}

void Session::raise_ring_failure() {
  const Lock lock(mutex_);
  if (const auto failure = std::exchange(ring_failure_, std::nullopt))
    throw_error(failure->code, failure->message);
}

void Session::forget_ring_failure() {
  const Lock lock(mutex_);
  ring_failure_.reset();
}

void Session::check() const {
  const Lock lock(mutex_);
  if (ended_) throw_error(ended_->code, ended_->message);
}

void Session::shut() {
  Lock lock(mutex_);
  ended_ = {ErrorCode::invalid_argument, "the run is closed"};
  lock.unlock();
  disconnect();
  lock.lock();
  ring_ = {};
}

}  // namespace ckptd
