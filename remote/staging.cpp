#include "remote/staging.hpp"

#include "common/os/fail.hpp"

namespace ckptd::remote {

Staging::Staging(Disk& disk, Rclone& rclone, std::string path, bool resumes)
    : StagedDisk(disk, std::move(path)), rclone_(rclone), resumes_(resumes) {
  if (!resumes) remove_tree(disk, folder());
}

Staging::~Staging() {
  if (!resumes_) clear();
}

void Staging::clear() {
  try {
    remove_tree(underlying(), folder());
  } catch (const Error&) {
    return;  // the next Staging at this path clears it
  }
}

bool Staging::download(const Paths& paths) {
  if (paths.empty()) return true;
  underlying().make_directory(folder());
  rclone_.download(paths, folder());
  bool all = true;
  for (const std::string& path : paths) {
    const bool came = underlying().exists(cat(folder(), '/', path));
    if (came) add(path);
    all = all && came;
  }
  return all;
}

}  // namespace ckptd::remote
