#pragma once

// Other views of a Disk's files.

#include <set>

#include "store/disk/disk.hpp"

namespace ckptd {

// Passes each call on, with the path that `place_of` gives.
class DiskView : public Disk {
 public:
  explicit DiskView(Disk& disk) : disk_(disk) {}

  [[nodiscard]] std::string root() const override { return disk_.root(); }
  std::unique_ptr<File> open(const std::string& path, bool direct) override {
    return disk_.open(place_of(path), direct);
  }
  std::unique_ptr<File> create(const std::string& path, bool direct) override {
    return disk_.create(place_of(path), direct);
  }
  std::unique_ptr<IoQueue> make_queue(unsigned depth) override { return disk_.make_queue(depth); }
  std::optional<std::uint64_t> size_of(const std::string& path) override {
    return disk_.size_of(place_of(path));
  }
  std::vector<std::string> list(const std::string& path) override { return disk_.list(place_of(path)); }
  void make_directory(const std::string& path) override { disk_.make_directory(place_of(path)); }
  void sync_directory(const std::string& path) override { disk_.sync_directory(place_of(path)); }
  bool rename(const std::string& from, const std::string& to) override {
    return disk_.rename(place_of(from), place_of(to));
  }
  bool link(const std::string& from, const std::string& to) override {
    return disk_.link(place_of(from), place_of(to));
  }
  void remove(const std::string& path) override { disk_.remove(place_of(path)); }
  void remove_directory(const std::string& path) override { disk_.remove_directory(place_of(path)); }
  std::unique_ptr<FileLock> try_lock(const std::string& path) override {
    return disk_.try_lock(place_of(path));
  }

  [[nodiscard]] DirectoryId identity() const override { return disk_.identity(); }
  [[nodiscard]] bool is_deleted() const override { return disk_.is_deleted(); }
  [[nodiscard]] bool is_open_in(std::int64_t pid) const override { return disk_.is_open_in(pid); }
  [[nodiscard]] FreeSpace free_space() const override { return disk_.free_space(); }
  [[nodiscard]] bool may_be_shared() const override { return disk_.may_be_shared(); }
  [[nodiscard]] std::string describe_io() const override { return disk_.describe_io(); }

 protected:
  [[nodiscard]] virtual std::string place_of(const std::string& path) const = 0;
  [[nodiscard]] Disk& underlying() const { return disk_; }

 private:
  Disk& disk_;
};

// A folder of `disk`, or all of it for an empty name. It has the same `identity`. The second form does not
// keep `disk` alive.
std::shared_ptr<Disk> folder_of(std::shared_ptr<Disk> disk, const std::string& folder);
std::shared_ptr<Disk> folder_of(Disk& disk, const std::string& folder);

// Makes the folder and those above it, and syncs their names.
void make_folder(Disk& disk, const std::string& folder);
// It never follows a symbolic link.
void remove_tree(Disk& disk, const std::string& path);

// Files that came from elsewhere wait in a folder until they have been checked. This shows the directory with
// them in their places. The caller keeps other writers out of that folder.
class StagedDisk : public DiskView {
 public:
  StagedDisk(Disk& disk, std::string folder) : DiskView(disk), folder_(std::move(folder)) {}

  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] const std::set<std::string>& files() const { return files_; }
  // From now on, `path` means the file of that path within the folder.
  void add(const std::string& path) { files_.insert(path); }
  void discard(const std::string& path) { files_.erase(path); }
  // Syncs the file and moves it into the directory, over whatever is there.
  void install(const std::string& path);

 private:
  [[nodiscard]] std::string place_of(const std::string& path) const override;

  std::string folder_;
  std::set<std::string> files_;
};

}  // namespace ckptd
