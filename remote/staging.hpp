#pragma once

#include <set>

#include "remote/rclone.hpp"
#include "store/disk/disk.hpp"

namespace ckptd::remote {

// Where downloads wait until they have been checked. As a Disk, it shows the run's directory with them in
// their places, for reading only. The caller holds a lock that keeps others out of `path`.
class Staging final : public Disk {
 public:
  Staging(Disk& disk, Rclone& rclone, std::string path);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() override;

  // Returns false when the remote no longer has all of them.
  bool download(const Paths& paths);
  [[nodiscard]] const std::set<std::string>& files() const { return files_; }
  void discard(const std::string& path) { files_.erase(path); }
  // Syncs the file and moves it into the run's directory, over whatever is there.
  void install(const std::string& path);

  [[nodiscard]] std::string root() const override { return disk_.root(); }
  std::unique_ptr<File> open(const std::string& path, bool direct) override {
    return disk_.open(place_of(path), direct);
  }
  std::optional<std::uint64_t> size_of(const std::string& path) override {
    return disk_.size_of(place_of(path));
  }
  std::vector<std::string> list(const std::string& directory) override { return disk_.list(directory); }
  std::unique_ptr<IoQueue> make_queue(unsigned depth) override { return disk_.make_queue(depth); }
  [[nodiscard]] DirectoryId identity() const override { return disk_.identity(); }
  [[nodiscard]] bool is_deleted() const override { return disk_.is_deleted(); }
  [[nodiscard]] bool may_be_shared() const override { return disk_.may_be_shared(); }
  [[nodiscard]] std::string describe_io() const override { return disk_.describe_io(); }

 private:
  std::unique_ptr<File> create(const std::string& path, bool /*direct*/) override { refuse(path); }
  void make_directory(const std::string& path) override { refuse(path); }
  void sync_directory(const std::string& path) override { refuse(path); }
  bool rename(const std::string& from, const std::string& /*to*/) override { refuse(from); }
  bool link(const std::string& from, const std::string& /*to*/) override { refuse(from); }
  void remove(const std::string& path) override { refuse(path); }
  void remove_directory(const std::string& path) override { refuse(path); }
  std::unique_ptr<FileLock> try_lock(const std::string& path) override { refuse(path); }

  [[noreturn]] void refuse(const std::string& path) const;
  [[nodiscard]] std::string place_of(const std::string& path) const;

  Disk& disk_;
  Rclone& rclone_;
  std::string path_;
  std::set<std::string> files_;
};

}  // namespace ckptd::remote
