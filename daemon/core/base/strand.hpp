#pragma once

#include <deque>
#include <utility>

#include "daemon/core/base/services.hpp"

namespace ckptd {

// Background work, one piece at a time and in order. It must outlive its work.
class Strand {
 public:
  explicit Strand(const Services& services) : services_(services) {}

  void push(Work work, Completion completion) {
    queue_.emplace_back(std::move(work), std::move(completion));
    if (queue_.size() == 1) start();
  }
  [[nodiscard]] std::size_t size() const { return queue_.size(); }
  [[nodiscard]] bool is_working() const { return !queue_.empty(); }

 private:
  void start() {
    services_.background(std::move(queue_.front().first), [this](const std::exception_ptr& error) {
      const Completion completion = std::move(queue_.front().second);
      queue_.pop_front();
      if (!queue_.empty()) start();
      if (completion) completion(error);
    });
  }

  const Services& services_;
  std::deque<std::pair<Work, Completion>> queue_;
};

}  // namespace ckptd
