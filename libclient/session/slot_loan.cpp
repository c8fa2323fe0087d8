#include "libclient/session/slot_loan.hpp"

#include <algorithm>

namespace ckptd {

std::unique_ptr<SlotLoan> SlotLoan::try_acquire(const RingView& ring, std::uint64_t size_bytes,
                                                std::size_t& taken) {
  while (true) {
    std::vector<SlotView> views;
    std::uint64_t floor = 0;
    for (const auto& slot : ring.slots) {
      // The ranks have agreed on their last save by now, so what is still tentative is of no use, and would
      // keep the ring from resizing.
      if (const SlotState state = slot->state(); state.ready() && state.tentative && !state.busy())
        slot->exchange(state, {.phase = Phase::empty});
      views.push_back({slot, slot->state()});
      if (views.back().state.ready() && !views.back().state.tentative)
        floor = std::max(floor, views.back().state.sequence);
    }
    taken = std::erase_if(
        views, [floor](const SlotView& view) { return view.state.busy() || view.state.holds(floor); });
    std::erase_if(views, [size_bytes](const SlotView& view) {
      return view.state.phase == Phase::retired || view.slot->capacity() < size_bytes;
    });
    if (views.empty()) return nullptr;
    const auto oldest = std::min_element(views.begin(), views.end(), [](const auto& a, const auto& b) {
      return a.state.sequence < b.state.sequence;
    });
    if (oldest->slot->exchange(oldest->state, {.phase = Phase::writing}))
      return std::make_unique<SlotLoan>(oldest->slot);
  }
}

std::unique_ptr<SlotLoan> SlotLoan::acquire(Session& session, std::uint64_t size_bytes, bool wait) {
  Deadline deadline = session.deadline();
  for (bool first = true;; first = false) {
    const RingView ring = session.ring();
    if (ring.granted_slots == 0 || ring.slot_bytes < size_bytes) {
      // The cause of a failure from before this call may have passed.
      first ? session.forget_ring_failure() : session.raise_ring_failure();
      session.request(session.reservation(size_bytes), "the daemon to reserve memory");
      continue;
    }
    std::size_t taken = 0;
    if (auto loan = try_acquire(ring, size_bytes, taken)) return loan;
    const bool all_taken = taken >= ring.granted_slots;
    if (all_taken && !wait) return nullptr;
    if (all_taken) {
      // The oldest snapshot that is owed frees its slot soonest. Asking for it also brings the news if the
      // disk fails.
      const auto snapshots = ready_slots(ring.slots);
      const auto owed = std::find_if(snapshots.begin(), snapshots.end(),
                                     [](const SlotView& view) { return view.state.owed; });
      if (owed != snapshots.end()) {
        session.request(protocol::Flush{owed->state.sequence}, "a free slot");
        deadline = session.deadline();
        continue;
      }
    }
    if (first) session.notify(protocol::Wake{});
    session.pause(deadline, "a free slot");
  }
}

SlotLoan::~SlotLoan() {
  if (!published_ && process_ == ::getpid())
    slot_->exchange({.phase = Phase::writing}, {.phase = Phase::empty});
}

Tensor SlotLoan::lend(DType dtype, Shape shape) {
  const std::uint64_t size = checked_size_bytes(dtype, shape);
  const std::uint64_t offset = next_offset(used_bytes_, size);
  if (offset + size > slot_->capacity()) {
    fail(ErrorCode::out_of_memory, "the loan has no room for another ", format_bytes(size),
         ". Ask for a larger one");
  }
  used_bytes_ = offset + size;
  Tensor tensor = Tensor::view(slot_->payload().data() + offset, dtype, std::move(shape));
  tensor.owner = slot_;
  lent_[tensor.data] = size;
  return tensor;
}

std::uint64_t SlotLoan::place(FlatTree& tree) {
  for (std::size_t i = 0; i < tree.arrays.size() && !lent_.empty(); ++i) {
    const Tensor& source = *tree.sources[i];
    const auto found = lent_.find(source.data);
    if (found == lent_.end() || source.size_bytes() > found->second ||
        !Strided(source, tree.arrays[i].order).contiguous())
      continue;
    lent_.erase(found);
    tree.arrays[i].slot_offset =
        static_cast<std::uint64_t>(static_cast<std::byte*>(source.data) - slot_->payload().data());
    tree.sources[i] = nullptr;
  }
  return place_arrays(tree, used_bytes_);
}

void SlotLoan::publish(const SlotState& state) {
  if (!slot_->exchange({.phase = Phase::writing}, state))
    fail(ErrorCode::daemon, "the slot was taken away during the capture");
  published_ = true;
}

std::uint64_t place_arrays(FlatTree& tree, std::uint64_t used_bytes) {
  for (std::size_t i = 0; i < tree.arrays.size(); ++i) {
    if (tree.sources[i] == nullptr) continue;
    const std::uint64_t size = tree.arrays[i].size_bytes();
    tree.arrays[i].slot_offset = next_offset(used_bytes, size);
    used_bytes = tree.arrays[i].slot_offset + size;
  }
  return used_bytes;
}

}  // namespace ckptd
