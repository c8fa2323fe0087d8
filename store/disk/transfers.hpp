#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "store/disk/disk.hpp"

namespace ckptd {

// Memory for direct I/O.
class IoBuffer {
 public:
  explicit IoBuffer(std::size_t size_bytes);
  [[nodiscard]] std::span<std::byte> bytes() const { return {data_.get(), data_.get_deleter().size}; }

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Unmap> data_;
};

// Whole reads and writes over an IoQueue: it continues short ones, and leaves direct I/O where that is
// refused. Declare it after the buffers that it uses: its destructor waits until the kernel is done with
// them.
class Transfers {
 public:
  // Gets the bytes moved, which are fewer than asked only for a read at the end of a file, or a negative
  // errno.
  using Done = std::function<void(std::int64_t)>;

  Transfers(Disk& disk, unsigned depth);
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers();

  // These first wait for room, so earlier transfers' `done` may run within them.
  void read(std::shared_ptr<File> file, std::uint64_t offset, std::span<std::byte> out, Done done);
  // Throws, here or in a later call, when the write fails.
  void write(std::shared_ptr<File> file, std::uint64_t offset, std::span<const std::byte> in,
             std::function<void()> done);

  // Finishes one transfer. Returns false when none is under way or, without `wait`, none has ended.
  bool finish_one(bool wait);
  void finish_all();
  [[nodiscard]] std::size_t in_flight() const { return pending_.size() - free_.size(); }

 private:
  struct Pending {
    std::shared_ptr<File> file;
    IoRequest rest;
    std::int64_t moved = 0;
    bool was_direct = false;
    Done done;
  };
  void start(Pending transfer);
  bool resubmit_if_unfinished(Pending& transfer, std::int64_t count);

  std::unique_ptr<IoQueue> queue_;
  std::vector<Pending> pending_;
  std::vector<std::size_t> free_;
  std::size_t submitted_ = 0;
};

}  // namespace ckptd
