#pragma once

#include "store/disk/disk.hpp"

namespace ckptd::test {

// The real disk, for a test to change one operation of.
class ForwardingDisk : public Disk {
 public:
  explicit ForwardingDisk(std::shared_ptr<Disk> real) : real_(std::move(real)) {}

  using Path = const std::string&;
  [[nodiscard]] std::string root() const override { return real_->root(); }
  std::unique_ptr<File> open(Path path, bool direct) override { return real_->open(path, direct); }
  std::unique_ptr<File> create(Path path, bool direct) override { return real_->create(path, direct); }
  std::optional<std::uint64_t> size_of(Path path) override { return real_->size_of(path); }
  std::vector<std::string> list(Path directory) override { return real_->list(directory); }
  void make_directory(Path path) override { real_->make_directory(path); }
  void sync_directory(Path path) override { real_->sync_directory(path); }
  bool rename(Path from, Path to) override { return real_->rename(from, to); }
  bool link(Path from, Path to) override { return real_->link(from, to); }
  void remove(Path path) override { real_->remove(path); }
  void remove_directory(Path path) override { real_->remove_directory(path); }
  std::unique_ptr<FileLock> try_lock(Path path) override { return real_->try_lock(path); }
  [[nodiscard]] DirectoryId identity() const override { return real_->identity(); }
  [[nodiscard]] bool is_deleted() const override { return real_->is_deleted(); }
  [[nodiscard]] bool may_be_shared() const override { return real_->may_be_shared(); }
  [[nodiscard]] std::string describe_io() const override { return real_->describe_io(); }
  std::unique_ptr<IoQueue> make_queue(unsigned depth) override { return real_->make_queue(depth); }

 private:
  std::shared_ptr<Disk> real_;
};

}  // namespace ckptd::test
