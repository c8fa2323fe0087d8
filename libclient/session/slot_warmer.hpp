#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/ipc/block.hpp"
#include "common/os/mutex.hpp"
#include "common/os/numa.hpp"

namespace ckptd {

// Maps new slots and segments, and registers them with CUDA, before a save needs them. Threads may share it.
class SlotWarmer {
 public:
  void add(const std::shared_ptr<Block>& block);
  // Returns whether that is news.
  bool use_device(int device);
  // Where new memory should lie.
  [[nodiscard]] numa::Node numa_node() const;

  [[nodiscard]] bool has_work() const;
  // Does a little of it, so that its thread can see to messages in between.
  void work(const std::vector<std::shared_ptr<Block>>& ring);

 private:
  struct Unmapped {
    std::weak_ptr<Block> block;
    std::uint64_t done_bytes = 0;
  };
  void map_some();
  void pin_some(const std::vector<std::shared_ptr<Block>>& ring);

  mutable Mutex mutex_;
  std::vector<Unmapped> unmapped_ CKPTD_GUARDED_BY(mutex_);
  std::optional<int> device_ CKPTD_GUARDED_BY(mutex_);
  numa::Node node_ CKPTD_GUARDED_BY(mutex_) = numa::node_of_cpus(numa::own_cpus());
  bool may_need_pinning_ CKPTD_GUARDED_BY(mutex_) = false;
};

}  // namespace ckptd
