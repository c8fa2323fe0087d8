#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "store/format/run_file.hpp"

namespace ckptd::cli {

// The directory that `ckpt cp` fills. Until `publish`, a marker in it keeps jobs and readers out, and lets a
// later copy clear it if this process is killed. Without `publish`, everything is left as it was found.
class NewRun {
 public:
  // `run` is `destination`, or a directory in it. Throws unless the destination is missing or empty.
  NewRun(const std::filesystem::path& destination, std::filesystem::path run);
  NewRun(const NewRun&) = delete;
  NewRun& operator=(const NewRun&) = delete;
  ~NewRun() { take_back(); }

  [[nodiscard]] Disk& disk() const { return *disk_; }
  // Where files may wait that belong beside the run.
  [[nodiscard]] std::filesystem::path staging() const;
  // Leaves an empty run, for another try.
  void clear();
  // Writes run.json, and moves the staged files to their places. All is durable on return.
  void publish(const RunFile& file);

 private:
  void claim(const std::filesystem::path& destination);
  void take_back() noexcept;

  std::filesystem::path run_;
  std::vector<std::filesystem::path> new_folders_;  // innermost first
  std::shared_ptr<Disk> disk_;
  std::unique_ptr<FileLock> lock_;  // null unless the directory is this object's to clear
};

}  // namespace ckptd::cli
