#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "common/os/fd.hpp"

namespace boost::interprocess {
class mapped_region;
}

namespace ckptd {

// A mapped memfd whose size is sealed, so that neither side can make the other fault. Forks do not inherit
// the mapping.
class SharedMemory {
 public:
  static SharedMemory create(const std::string& name, std::uint64_t size_bytes);
  enum class Access : std::uint8_t { read_write, read_only };
  // Throws unless `fd` is a sealed memfd of at least one page. One that is only read does not stay open.
  explicit SharedMemory(Fd fd, Access access = Access::read_write);
  SharedMemory(SharedMemory&& other) noexcept;
  ~SharedMemory();

  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] std::uint64_t inode() const { return inode_; }
  [[nodiscard]] std::span<std::byte> bytes() const;

  // Gives the range real pages, huge ones if it can, or throws. Without this a full machine would answer a
  // store with a signal.
  void commit_pages(std::uint64_t offset, std::uint64_t size_bytes) const;
  // Fills this process's page tables for the range, so that a later copy takes no faults.
  void map_pages(std::uint64_t offset, std::uint64_t size_bytes) const;
  // Returns the pages to the system even while a forked child still holds the descriptor. They then read as
  // zero.
  void discard_pages() const;

 private:
  Fd fd_;
  std::uint64_t inode_ = 0;
  std::unique_ptr<boost::interprocess::mapped_region> region_;
};

std::uint64_t inode_of(int fd);

}  // namespace ckptd
