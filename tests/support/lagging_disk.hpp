#pragma once

#include "tests/support/forwarding_disk.hpp"

namespace ckptd::test {

// The real disk, but no transfer ends before somebody waits for it, so it always looks slower than the
// writer.
class LaggingDisk final : public ForwardingDisk {
 public:
  using ForwardingDisk::ForwardingDisk;

  std::unique_ptr<IoQueue> make_queue(unsigned depth) override {
    return std::make_unique<Queue>(ForwardingDisk::make_queue(depth));
  }

 private:
  class Queue final : public IoQueue {
   public:
    explicit Queue(std::unique_ptr<IoQueue> real) : real_(std::move(real)) {}
    void submit(const IoRequest& request) override { real_->submit(request); }
    std::optional<IoResult> reap(bool wait) override { return wait ? real_->reap(true) : std::nullopt; }

   private:
    std::unique_ptr<IoQueue> real_;
  };
};

}  // namespace ckptd::test
