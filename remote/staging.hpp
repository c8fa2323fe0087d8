#pragma once

#include "remote/rclone.hpp"
#include "store/disk/view.hpp"

namespace ckptd::remote {

// Where downloads wait until they have been checked. The caller holds a lock that keeps others out of `path`.
class Staging final : public StagedDisk {
 public:
  // With `resumes`, it takes over what is there, and leaves what it has unless it is cleared.
  Staging(Disk& disk, Rclone& rclone, std::string path, bool resumes = false);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() override;

  // It passes over files that are there already. Returns false when the remote no longer has all of them.
  bool download(const Paths& paths);
  void clear();

 private:
  Rclone& rclone_;
  bool resumes_;
};

}  // namespace ckptd::remote
