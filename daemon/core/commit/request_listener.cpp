#include "daemon/core/commit/request_listener.hpp"

#include <algorithm>
#include <utility>

#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr double kRequestPollPeriod_s = 0.5;

}  // namespace

void RequestListener::poll(const std::set<std::uint32_t>& attempts) {
  if (attempts.empty() || is_working()) return;
  auto board = context_.services.siblings->board_of(context_.trainer.attempt().nonce, attempts);
  if (board != board_) answered_reads_ = 0;
  board_ = std::move(board);
  if (std::exchange(answered_reads_, board_->reads) != board_->reads) answer_all();

  const double now_s = context_.services.now_s();
  if (now_s - board_->polled_at_s < kRequestPollPeriod_s) return;
  board_->polled_at_s = now_s;
  const auto requests = std::make_shared<std::vector<PersistRequest>>();
  const auto read = [disk = context_.target.disk, attempts, requests] {
    for (const std::uint32_t attempt : attempts) {
      for (const PersistRequest& request : read_persist_requests(*disk, attempt))
        requests->push_back(request);
    }
  };
  strand_.push(read, [this, requests](const std::exception_ptr& error) {
    if (error) return;
    board_->requests = std::move(*requests);
    answered_reads_ = ++board_->reads;
    answer_all();
  });
}

void RequestListener::answer_all() {
  const auto known = std::exchange(answered_, {});
  for (const PersistRequest& request : board_->requests) {
    if (std::find(known.begin(), known.end(), request) != known.end() ||
        answer(request, context_.target.disk))
      answered_.push_back(request);
  }
}

// Returns false when the trainer may still capture the snapshot.
bool RequestListener::answer(const PersistRequest& request, const std::shared_ptr<Disk>& disk) {
  const bool past = is_past(request.id);  // first, since the trainer may publish the snapshot at any time
  if (owe(request)) return true;
  if (!past) return false;
  strand_.push(
      [disk, rank = context_.target.rank, id = request.id] {
        if (!disk->exists(paths::manifest(id, rank))) give_up(*disk, id);
      },
      [this, request](const std::exception_ptr& error) {
        if (error) std::erase(answered_, request);
      });
  return true;
}

bool RequestListener::owe(const PersistRequest& request) {
  const auto snapshots = context_.ring.snapshots();
  return std::any_of(snapshots.begin(), snapshots.end(), [&request](const SlotView& view) {
    const auto header = view.slot->header(view.state.sequence);
    return header && header->id == request.id &&
           view.slot->owe(view.state.sequence, request.terms.cause, request.terms.protect);
  });
}

// Whether the trainer is certain not to capture that snapshot from now on.
bool RequestListener::is_past(const CheckpointId& id) const {
  const TrainerLink& trainer = context_.trainer;
  // A trainer that is still connecting may hand back slots, or capture anything.
  if (!trainer.is_open()) return !trainer.is_present();
  if (id.attempt != trainer.attempt().number) return true;
  const auto newest = context_.ring.newest_header();
  return (newest && newest->id > id) || (id.repeat == 0 && id.step < trainer.control().skipped_below_step);
}

}  // namespace ckptd
