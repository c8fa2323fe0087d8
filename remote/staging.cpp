#include "remote/staging.hpp"

#include "common/os/fail.hpp"

namespace ckptd::remote {
namespace {

// It never follows a symbolic link: it tries to unlink each path, and descends only where that fails.
void remove_tree(Disk& disk, const std::string& path) {
  try {
    return disk.remove(path);
  } catch (const SystemError& error) {
    if (error.number() != EISDIR && error.number() != EPERM) throw;
  }
  for (const std::string& name : disk.list(path)) remove_tree(disk, cat(path, '/', name));
  disk.remove_directory(path);
}

}  // namespace

Staging::Staging(Disk& disk, Rclone& rclone, std::string path)
    : disk_(disk), rclone_(rclone), path_(std::move(path)) {
  remove_tree(disk_, path_);
}

Staging::~Staging() {
  try {
    remove_tree(disk_, path_);
  } catch (const Error&) {
    return;  // the next Staging at this path clears it
  }
}

bool Staging::download(const Paths& paths) {
  if (paths.empty()) return true;
  disk_.make_directory(path_);
  rclone_.download(paths, path_);
  bool all = true;
  for (const std::string& path : paths) {
    const bool came = disk_.exists(cat(path_, '/', path));
    if (came) files_.insert(path);
    all = all && came;
  }
  return all;
}

void Staging::install(const std::string& path) {
  const std::string place = place_of(path);
  const auto file = disk_.open(place, false);
  if (!file) fail(ErrorCode::io, disk_.label(place), " was removed while it was being fetched");
  file->sync();
  disk_.rename(place, path);
  files_.erase(path);
}

void Staging::refuse(const std::string& path) const {
  throw SystemError(EROFS, "cannot change " + label(path));
}

std::string Staging::place_of(const std::string& path) const {
  return files_.contains(path) ? cat(path_, '/', path) : path;
}

}  // namespace ckptd::remote
