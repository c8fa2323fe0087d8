#include "store/disk/transfers.hpp"

#include <sys/mman.h>

#include <numeric>

#include "common/os/fail.hpp"

namespace ckptd {

IoBuffer::IoBuffer(std::size_t size_bytes) : data_(nullptr, Unmap{size_bytes}) {
  void* data = ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail_errno("cannot allocate a buffer of ", format_bytes(size_bytes));
  ::madvise(data, size_bytes, MADV_DONTFORK);  // a fork must not split pages that the kernel is filling
  ::madvise(data, size_bytes, MADV_HUGEPAGE);
  data_.reset(static_cast<std::byte*>(data));
}

void IoBuffer::Unmap::operator()(std::byte* data) const { ::munmap(data, size); }

Transfers::Transfers(Disk& disk, unsigned depth)
    : queue_(disk.make_queue(depth)), pending_(depth), free_(depth) {
  std::iota(free_.begin(), free_.end(), 0);
}

Transfers::~Transfers() {
  try {
    for (; submitted_ > 0; --submitted_) queue_->reap(true);
  } catch (const Error&) {
    queue_.reset();  // the queue itself is broken, and closing it is all that is left
  }
}

void Transfers::read(std::shared_ptr<File> file, std::uint64_t offset, std::span<std::byte> out, Done done) {
  const IoRequest request{file.get(), false, offset, out};
  start({std::move(file), request, 0, false, std::move(done)});
}

void Transfers::write(std::shared_ptr<File> file, std::uint64_t offset, std::span<const std::byte> in,
                      std::function<void()> done) {
  const IoRequest request{file.get(), true, offset, {const_cast<std::byte*>(in.data()), in.size()}};
  auto checked = [target = file.get(), size = in.size(), done = std::move(done)](std::int64_t moved) {
    if (std::cmp_not_equal(moved, size)) {
      throw SystemError(moved < 0 ? static_cast<int>(-moved) : EIO, cat("cannot write ", target->label()));
    }
    done();
  };
  start({std::move(file), request, 0, false, std::move(checked)});
}

void Transfers::start(Pending transfer) {
  while (free_.empty()) finish_one(true);
  transfer.rest.tag = free_.back();
  transfer.was_direct = transfer.file->is_direct();
  queue_->submit(transfer.rest);
  ++submitted_;
  free_.pop_back();
  const std::size_t tag = transfer.rest.tag;
  pending_[tag] = std::move(transfer);
}

bool Transfers::resubmit_if_unfinished(Pending& transfer, std::int64_t count) {
  IoRequest& rest = transfer.rest;
  if (count == -EINVAL && transfer.was_direct) {
    transfer.file->stop_direct();
  } else if (count > 0) {
    transfer.moved += count;
    rest.offset += static_cast<std::uint64_t>(count);
    rest.data = rest.data.subspan(static_cast<std::size_t>(count));
    if (rest.data.empty() || (!rest.write && rest.offset >= transfer.file->size())) return false;
  } else if (count != -EINTR && count != -EAGAIN) {
    if (count < 0) transfer.moved = count;
    return false;
  }
  transfer.was_direct = transfer.file->is_direct();
  queue_->submit(rest);
  ++submitted_;
  return true;
}

bool Transfers::finish_one(bool wait) {
  while (submitted_ > 0) {
    const auto result = queue_->reap(wait);
    if (!result) return false;
    --submitted_;
    if (resubmit_if_unfinished(pending_[result->tag], result->count)) continue;
    const Pending finished = std::exchange(pending_[result->tag], {});
    free_.push_back(result->tag);
    finished.done(finished.moved);
    return true;
  }
  return false;
}

void Transfers::finish_all() {
  while (finish_one(true)) {
  }
}

}  // namespace ckptd
