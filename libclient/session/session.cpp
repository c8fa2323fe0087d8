#include "libclient/session/session.hpp"

#include <algorithm>

#include "common/os/system.hpp"

namespace ckptd {

Session::Session(protocol::Open request, std::function<void()> on_wait)
    : on_wait_(std::move(on_wait)),
      header_{.rank = request.rank,
              .world_size = request.world_size,
              .job_rank = request.place.job_size != 0 ? request.rank_in_job() : 0,
              .job_size = request.place.job_size},
      node_ranks_(request.place.node_ranks),
      open_(std::move(request)) {}

SnapshotHeader Session::new_header(const CheckpointId& id, std::uint64_t data_bytes) const {
  SnapshotHeader header = header_;
  header.id = id;
  header.nonce = attempt().nonce;
  header.time = wall_s();
  header.data_bytes = data_bytes;
  return header;
}

bool Session::is_own(const SnapshotHeader& header) const {
  return header.rank_in_job() == header_.rank_in_job() && header.size_of_job() == header_.size_of_job();
}

std::optional<protocol::Failure> Session::failure_of(std::uint64_t sequence) const {
  const Lock lock(mutex_);
  return last_failed_ && last_failed_->sequence == sequence ? std::optional(last_failed_->failure)
                                                            : std::nullopt;
}

std::pair<protocol::Open, std::vector<Fd>> Session::opening() const {
  const Lock lock(mutex_);
  std::vector<Fd> fds;
  for (const auto& block : ring_.blocks()) fds.push_back(duplicate(block->memory().fd()));
  return {open_, std::move(fds)};
}

void Session::on_opened(protocol::Message& answer) {
  const auto& opened = answer_of<protocol::Opened>(answer);
  if (answer.fds.empty()) fail(ErrorCode::daemon, "the daemon sent no control page");
  auto control = std::make_shared<SharedMemory>(std::move(answer.fds.front()));
  answer.fds.erase(answer.fds.begin());

  Lock lock(mutex_);
  if (!control_) opened_ = opened;
  control_ = std::move(control);
  const auto added = ring_.map(std::move(answer.fds));
  ring_.grant.slots = 0;
  open_.resume = opened.attempt;
  open_.place.own_disks = opened.own_disks;
  lock.unlock();
  for (const auto& block : added) on_new_block(block);
}

void Session::on_message(protocol::Message& message) {
  using namespace protocol;
  Lock lock(mutex_);
  if (const auto* begun = std::get_if<Begun>(&message.body)) open_.resume = begun->attempt;
  if (message.request != 0) return;
  if (const auto* ring = std::get_if<Ring>(&message.body)) {
    std::vector<std::shared_ptr<Block>> added;
    try {
      if (ring->error.empty() || !message.fds.empty()) added = ring_.map(std::move(message.fds));
    } catch (const SystemError& error) {
      lock.unlock();
      return on_ring_missed(error);
    }
    ring_.grant = ring->grant;
    ring_failure_.reset();
    if (!ring->error.empty()) ring_failure_ = {ErrorCode::out_of_memory, ring->error};
    lock.unlock();
    for (const auto& block : added) on_new_block(block);
  } else if (const auto* committed = std::get_if<Committed>(&message.body)) {
    if (write_failure_ && write_failure_->sequence == committed->sequence) write_failure_.reset();
    const auto found = tickets_.find(committed->sequence);
    if (const auto ticket = found != tickets_.end() ? found->second.lock() : nullptr)
      ticket->committed = *committed;
  } else if (const auto* failed = std::get_if<WriteFailed>(&message.body)) {
    last_failed_ = write_failure_ = *failed;
  } else if (const auto* failure = std::get_if<Failure>(&message.body)) {
    if (failure->code == ErrorCode::busy && !ended_) ended_ = *failure;
  }
}

void Session::on_ring_missed(const Error& error) {
  const Lock lock(mutex_);
  ring_.grant.slots = 0;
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

protocol::Grant Session::grant() const {
  const Lock lock(mutex_);
  return ring_.grant;
}

std::vector<std::shared_ptr<Slot>> Session::slots() const {
  const Lock lock(mutex_);
  return ring_.slots;
}

std::optional<SlotView> Session::find_snapshot(std::uint64_t sequence) const {
  for (const auto& slot : slots()) {
    if (const SlotState state = slot->state(); state.holds(sequence)) return SlotView{slot, state};
  }
  return std::nullopt;
}

std::optional<SlotView> Session::find_snapshot(const CheckpointId& id) const {
  for (const SlotView& view : snapshots()) {
    if (const auto header = view.slot->header(view.state.sequence); header && header->id == id) return view;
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
