#include "libclient/session/slot_warmer.hpp"

#include <algorithm>

#include "libclient/cuda/driver.hpp"
#include "libclient/session/ring_view.hpp"

namespace ckptd {

void SlotWarmer::add(const std::shared_ptr<Block>& block) {
  const Lock lock(mutex_);
  unmapped_.push_back({block});
  may_need_pinning_ = device_.has_value();
}

bool SlotWarmer::use_device(int device) {
  const Lock lock(mutex_);
  if (std::exchange(device_, device) == device) return false;
  if (const numa::Node node = numa::node_of_device(cuda::bus_id(device))) node_ = node;
  may_need_pinning_ = true;
  return true;
}

numa::Node SlotWarmer::numa_node() const {
  const Lock lock(mutex_);
  return node_;
}

bool SlotWarmer::has_work() const {
  const Lock lock(mutex_);
  return !unmapped_.empty() || may_need_pinning_;
}

void SlotWarmer::work(const std::vector<std::shared_ptr<Block>>& ring) {
  map_some();
  pin_some(ring);
}

void SlotWarmer::map_some() {
  constexpr std::uint64_t kStride = 16 * kMiB;
  Lock lock(mutex_);
  if (unmapped_.empty()) return;
  const auto block = unmapped_.front().block.lock();
  const std::uint64_t offset = unmapped_.front().done_bytes;
  unmapped_.front().done_bytes += kStride;
  // Touching a retired block would give it pages again.
  const std::uint64_t size = block && !block->is_retired() ? block->memory().bytes().size() : 0;
  if (offset + kStride >= size) unmapped_.erase(unmapped_.begin());
  lock.unlock();
  if (offset < size) block->memory().map_pages(offset, std::min(kStride, size - offset));
}

void SlotWarmer::pin_some(const std::vector<std::shared_ptr<Block>>& ring) {
  Lock lock(mutex_);
  if (!unmapped_.empty() || !std::exchange(may_need_pinning_, false)) return;
  const int device = device_.value_or(0);
  lock.unlock();
  bool pinned = false;
  try {
    pinned = std::any_of(ring.begin(), ring.end(), [device](const auto& block) {
      return !block->is_retired() && pins_of(*block).pin_next(device);
    });
  } catch (const Error&) {
    return;  // the next copy meets the same fault, and reports it
  }
  lock.lock();
  may_need_pinning_ = may_need_pinning_ || pinned;
}

}  // namespace ckptd
