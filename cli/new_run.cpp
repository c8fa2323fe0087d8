#include "cli/new_run.hpp"

#include <algorithm>
#include <array>

#include "common/os/system.hpp"
#include "libclient/session/opening.hpp"
#include "store/disk/probe.hpp"
#include "store/format/files.hpp"
#include "store/format/run_path.hpp"

namespace ckptd::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStaged = "staged-files";
// All that a copy writes before run.json, besides its marker.
constexpr std::array kCopiedParts{paths::kCheckpoints, paths::kMarks, paths::kPacks, kStaged};

bool is_copied_part(const std::string& name) {
  return is_temporary_name(name) || std::ranges::count(kCopiedParts, name) > 0;
}

// Whether it holds what a killed copy leaves, and nothing else.
bool is_unfinished(Disk& disk) {
  const auto names = disk.list(".");
  return std::ranges::count(names, kUnfinishedCopy) > 0 &&
         std::ranges::all_of(names, [](const std::string& name) {
           return name == kUnfinishedCopy || name == "lost+found" || is_copied_part(name);
         });
}

[[noreturn]] void refuse_occupied(const fs::path& destination) {
  fail(ErrorCode::invalid_argument, in_quotes(destination.native()),
       " exists and is not an empty directory. The last argument names a new run");
}

}  // namespace

NewRun::NewRun(const fs::path& destination, fs::path run) : run_(std::move(run)) {
  try {
    claim(destination);
    clear();
  } catch (...) {
    take_back();
    throw;
  }
}

void NewRun::claim(const fs::path& destination) {
  std::error_code error;
  const bool is_there = fs::exists(destination, error);
  if (is_there && !fs::is_directory(destination, error)) refuse_occupied(destination);
  const bool is_leftover = fs::is_directory(run_, error) && is_unfinished(*open_disk(run_));
  if (is_there && !(is_leftover && run_ == destination)) {
    for (const std::string& name : open_disk(destination)->list(".")) {
      const bool is_run = destination / name == run_ && (is_leftover || fs::is_empty(run_, error));
      if (!is_run && name != "lost+found") refuse_occupied(destination);
    }
  }
  if (!is_leftover) {
    check_run_path(run_);
    for (fs::path at = run_; at.has_relative_path() && !fs::exists(at, error); at = at.parent_path())
      new_folders_.push_back(at);
  }
  const Fd directory = is_leftover ? open_directory(run_) : make_run_directory(run_);
  disk_ = open_disk(duplicate(directory.get()), run_);
  auto lock = disk_->try_lock(kUnfinishedCopy);
  if (!lock || (is_leftover && !lock->enforced())) {
    fail(ErrorCode::busy, "another `ckpt cp` may still be writing ", in_quotes(destination.native()),
         ". Wait for it, or remove the directory");
  }
  if (disk_->exists(paths::kRun)) {  // a job or another copy was quicker
    disk_->remove(kUnfinishedCopy);
    refuse_occupied(destination);
  }
  lock_ = std::move(lock);
  require_file_system(directory.get(), run_, 1);
  disk_->sync_directory(".");
}

fs::path NewRun::staging() const { return run_ / kStaged; }

void NewRun::clear() {
  for (const std::string& part : disk_->list(".")) {
    std::error_code error;
    if (is_copied_part(part)) fs::remove_all(run_ / part, error);
    if (error) throw SystemError(error.value(), "cannot remove " + disk_->label(part));
  }
  for (const char* part : {paths::kCheckpoints, paths::kPacks}) disk_->make_directory(part);
  disk_->sync_directory(".");
}

void NewRun::publish(const RunFile& file) {
  if (!publish_file(*disk_, paths::kRun, file.serialize())) {
    lock_.reset();
    fail(ErrorCode::busy, "a job has opened ", in_quotes(run_.native()), " during the copy");
  }
  const auto lock = std::move(lock_);
  new_folders_.clear();
  const auto staged = disk_->list(kStaged);
  for (const std::string& name : staged) disk_->rename(cat(kStaged, '/', name), "../" + name);
  if (!staged.empty()) disk_->sync_directory("..");
  if (disk_->exists(kStaged)) disk_->remove_directory(kStaged);
  disk_->remove(kUnfinishedCopy);
  disk_->sync_directory(".");
}

void NewRun::take_back() noexcept {
  std::error_code error;
  if (lock_) {
    fs::remove(run_ / paths::kRun, error);
    for (const char* part : kCopiedParts) {
      if (!error) fs::remove_all(run_ / part, error);
    }
    lock_.reset();
    if (!error) fs::remove(run_ / kUnfinishedCopy, error);
  }
  for (const fs::path& folder : new_folders_) fs::remove(folder, error);
}

}  // namespace ckptd::cli
