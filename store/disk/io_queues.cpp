#include "store/disk/io_queues.hpp"

#include <liburing.h>

#include <algorithm>
#include <deque>

#include "common/os/fail.hpp"
#include "common/os/mutex.hpp"
#include "common/os/system.hpp"

namespace ckptd {
namespace {

class UringQueue final : public IoQueue {
 public:
  explicit UringQueue(unsigned depth) {
    if (const int result = io_uring_queue_init(depth, &ring_, 0); result < 0) {
      throw SystemError(-result, "cannot set up io_uring");
    }
    // This feature came with the plain read and write operations, in Linux 5.6.
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0) {
      io_uring_queue_exit(&ring_);
      throw SystemError(ENOSYS, "cannot read and write through io_uring");
    }
  }
  UringQueue(const UringQueue&) = delete;
  UringQueue& operator=(const UringQueue&) = delete;
  ~UringQueue() override { io_uring_queue_exit(&ring_); }

  void submit(const IoRequest& request) override {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    const int fd = static_cast<KernelFile*>(request.file)->fd();
    const auto size = static_cast<unsigned>(request.data.size());
    if (request.write) {
      io_uring_prep_write(entry, fd, request.data.data(), size, request.offset);
    } else {
      io_uring_prep_read(entry, fd, request.data.data(), size, request.offset);
    }
    entry->user_data = request.tag;
    io_uring_submit(&ring_);  // what the kernel does not take now stays queued for `reap`
  }

  std::optional<IoResult> reap(bool wait) override {
    io_uring_cqe* entry = nullptr;
    while (io_uring_peek_cqe(&ring_, &entry) != 0) {
      if (!wait) return std::nullopt;
      const int result = io_uring_submit_and_wait(&ring_, 1);
      if (result < 0 && result != -EINTR && result != -EAGAIN && result != -EBUSY) {
        throw SystemError(-result, "cannot wait for io_uring");
      }
    }
    const IoResult result{entry->user_data, entry->res};
    io_uring_cqe_seen(&ring_, entry);
    return result;
  }

 private:
  io_uring ring_{};
};

class ThreadQueue final : public IoQueue {
 public:
  explicit ThreadQueue(unsigned depth) : max_threads_(std::min(depth, 4U)) { threads_.reserve(max_threads_); }
  ThreadQueue(const ThreadQueue&) = delete;
  ThreadQueue& operator=(const ThreadQueue&) = delete;
  ~ThreadQueue() override {
    {
      const Lock lock(mutex_);
      stopping_ = true;
    }
    submitted_.notify_all();
    for (auto& thread : threads_) thread.join();
  }

  void submit(const IoRequest& request) override {
    try {
      if (threads_.size() < max_threads_) threads_.push_back(start_thread([this] { serve(); }));
    } catch (const SystemError&) {
      max_threads_ = threads_.size();  // it makes do with those that it has, or with the caller's
    }
    const Lock lock(mutex_);
    if (threads_.empty()) return results_.push_back(transfer(request));
    requests_.push_back(request);
    submitted_.notify_one();
  }

  std::optional<IoResult> reap(bool wait) override {
    const Lock lock(mutex_);
    while (wait && results_.empty()) finished_.wait(mutex_);
    if (results_.empty()) return std::nullopt;
    const IoResult result = results_.front();
    results_.pop_front();
    return result;
  }

 private:
  static IoResult transfer(const IoRequest& request) {
    return {request.tag, request.write ? request.file->write_some(request.offset, request.data)
                                       : request.file->read_some(request.offset, request.data)};
  }

  void serve() {
    Lock lock(mutex_);
    while (true) {
      while (!stopping_ && requests_.empty()) submitted_.wait(mutex_);
      if (stopping_) return;
      const IoRequest request = requests_.front();
      requests_.pop_front();
      lock.unlock();
      const IoResult result = transfer(request);
      lock.lock();
      results_.push_back(result);
      finished_.notify_one();
    }
  }

  std::size_t max_threads_;
  std::vector<std::thread> threads_;
  Mutex mutex_;
  Condition submitted_, finished_;
  std::deque<IoRequest> requests_ CKPTD_GUARDED_BY(mutex_);
  std::deque<IoResult> results_ CKPTD_GUARDED_BY(mutex_);
  bool stopping_ CKPTD_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::unique_ptr<IoQueue> make_uring_queue(unsigned depth) { return std::make_unique<UringQueue>(depth); }
std::unique_ptr<IoQueue> make_thread_queue(unsigned depth) { return std::make_unique<ThreadQueue>(depth); }

}  // namespace ckptd
