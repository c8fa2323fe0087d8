#include "libclient/session/slot_loan.hpp"

#include <algorithm>
#include <functional>

namespace ckptd {

SlotUse survey_slots(const std::vector<std::shared_ptr<Slot>>& slots) {
  SlotUse use;
  for (const auto& slot : slots) {
    // The ranks have agreed on their last save by now, so what is still tentative is of no use, and would
    // keep the ring from resizing.
    if (const SlotState state = slot->state(); state.ready() && state.tentative && !state.busy())
      slot->exchange(state, {.phase = Phase::empty});
    const SlotView view{slot, slot->state()};
    if (view.state.phase == Phase::retired) continue;
    use.free.push_back(view);
    if (view.state.may_be_floor() && (!use.floor || use.floor->state.sequence < view.state.sequence))
      use.floor = view;
  }
  use.taken = std::erase_if(use.free, [&use](const SlotView& view) {
    if (view.state.busy() || (use.floor && view.slot == use.floor->slot)) return true;
    if (view.state.kept) use.kept.push_back(view);
    return view.state.kept;
  });
  for (auto* views : {&use.free, &use.kept})
    std::ranges::stable_sort(*views, {}, [](const SlotView& view) { return view.state.sequence; });
  // The oldest lease goes last, so that one of several slow followers gets to its end.
  const auto leased =
      std::stable_partition(use.free.begin(), use.free.end(), std::not_fn(&SlotView::is_leased));
  std::reverse(leased, use.free.end());
  use.leased = static_cast<std::size_t>(use.free.end() - leased);
  return use;
}

std::unique_ptr<SlotLoan> SlotLoan::try_acquire(const std::vector<std::shared_ptr<Slot>>& slots,
                                                std::uint64_t size_bytes, LateAlarm late_alarm) {
  while (true) {
    auto views = survey_slots(slots).free;
    if (const auto age = static_cast<std::size_t>(late_alarm); age > 0 && age <= views.size()) {
      auto by_age = views;
      std::ranges::sort(by_age, std::greater(), [](const SlotView& view) { return view.state.sequence; });
      const SlotView& needed = by_age[age - 1];
      std::stable_partition(views.begin(), views.end(), [&needed](const SlotView& view) {
        return view.slot != needed.slot || !view.state.ready();
      });
      std::stable_partition(views.begin(), views.end(), std::not_fn(&SlotView::is_firmly_leased));
    }
    const auto oldest = std::ranges::find_if(
        views, [size_bytes](const SlotView& view) { return view.slot->capacity() >= size_bytes; });
    if (oldest == views.end()) return nullptr;
    if (oldest->slot->exchange(oldest->state, {.phase = Phase::writing}))
      return std::make_unique<SlotLoan>(oldest->slot);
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
