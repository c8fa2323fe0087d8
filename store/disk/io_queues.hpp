#pragma once

#include <memory>

#include "store/disk/disk.hpp"

namespace ckptd {

// A File that the kernel can be pointed at.
class KernelFile : public File {
 public:
  [[nodiscard]] virtual int fd() const = 0;
};

// Takes KernelFiles only. Throws SystemError where io_uring is missing or forbidden.
std::unique_ptr<IoQueue> make_uring_queue(unsigned depth);

// Blocking calls on a few threads.
std::unique_ptr<IoQueue> make_thread_queue(unsigned depth);

}  // namespace ckptd
