#include "store/disk/view.hpp"

#include "common/os/fail.hpp"

namespace ckptd {
namespace {

std::string folder_above(const std::string& folder) {
  const std::size_t slash = folder.rfind('/');
  return slash == std::string::npos ? "." : folder.substr(0, slash);
}

class FolderDisk final : public DiskView {
 public:
  FolderDisk(std::shared_ptr<Disk> disk, std::string folder)
      : DiskView(*disk), owner_(std::move(disk)), folder_(std::move(folder)) {}

  [[nodiscard]] std::string root() const override { return cat(owner_->root(), '/', folder_); }

 private:
  [[nodiscard]] std::string place_of(const std::string& path) const override {
    if (path == "..") return folder_above(folder_);
    return path == "." ? folder_ : cat(folder_, '/', path);
  }

  std::shared_ptr<Disk> owner_;
  std::string folder_;
};

}  // namespace

std::shared_ptr<Disk> folder_of(std::shared_ptr<Disk> disk, const std::string& folder) {
  if (folder.empty()) return disk;
  return std::make_shared<FolderDisk>(std::move(disk), folder);
}

std::shared_ptr<Disk> folder_of(Disk& disk, const std::string& folder) {
  return folder_of(std::shared_ptr<Disk>(std::shared_ptr<Disk>(), &disk), folder);
}

void make_folder(Disk& disk, const std::string& folder) {
  const std::string above = folder_above(folder);
  if (above != ".") make_folder(disk, above);
  disk.make_directory(folder);
  disk.sync_directory(above);
}

// It tries to unlink each path, and descends only where that fails.
void remove_tree(Disk& disk, const std::string& path) {
  try {
    return disk.remove(path);
  } catch (const SystemError& error) {
    if (error.number() != EISDIR && error.number() != EPERM) throw;
  }
  for (const std::string& name : disk.list(path)) remove_tree(disk, cat(path, '/', name));
  disk.remove_directory(path);
}

void StagedDisk::install(const std::string& path) {
  Disk& disk = underlying();
  const std::string place = place_of(path);
  const auto file = disk.open(place, false);
  if (!file) fail(ErrorCode::io, disk.label(place), " was removed while it was being fetched");
  file->sync();
  disk.rename(place, path);
  files_.erase(path);
}

std::string StagedDisk::place_of(const std::string& path) const {
  return files_.contains(path) ? cat(folder_, '/', path) : path;
}

}  // namespace ckptd
