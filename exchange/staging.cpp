#include "exchange/staging.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "common/os/fail.hpp"
#include "store/disk/disk.hpp"

namespace ckptd::exchange {
namespace {

namespace fs = std::filesystem;

// The store's message for a full disk advises removing checkpoints, which does not fit an export.
[[noreturn]] void cannot_write(const std::string& label) {
  if (errno != ENOSPC && errno != EDQUOT) fail_errno("cannot write ", label);
  fail(ErrorCode::io, "cannot write ", label, ": there is no space left. Free some, or export elsewhere");
}

// Renames that are undone, last first, unless all of them work.
class Moves {
 public:
  Moves() = default;
  Moves(const Moves&) = delete;
  ~Moves() {
    for (auto move = done_.rbegin(); move != done_.rend(); ++move)
      ::rename(move->second.c_str(), move->first.c_str());
  }
  void add(const fs::path& from, const fs::path& to) {
    if (::rename(from.c_str(), to.c_str()) != 0)
      fail_errno("cannot move ", in_quotes(from.native()), " to ", in_quotes(to.native()));
    done_.emplace_back(from, to);
  }
  void keep() { done_.clear(); }

 private:
  std::vector<std::pair<fs::path, fs::path>> done_;
};

}  // namespace

Staging::Staging(Plan plan) : plan_(std::move(plan)) {
  try {
    claim();
  } catch (...) {
    clean_up();
    throw;
  }
}

void Staging::claim() {
  const std::string folder = in_quotes(plan_.folder.native());
  std::error_code error;
  if (fs::exists(plan_.folder, error) && !fs::is_directory(plan_.folder, error))
    fail(ErrorCode::invalid_argument, folder,
         " is a file, and the export needs a folder there. Choose another name");
  if (fs::exists(plan_.folder / "rank-0.manifest", error))
    fail(ErrorCode::invalid_argument, folder, " is a checkpoint's own folder. Export to another");
  for (fs::path at = plan_.folder; at.has_relative_path() && !fs::exists(at, error); at = at.parent_path())
    new_folders_.push_back(at);
  fs::create_directories(plan_.folder, error);
  if (error) throw SystemError(error.value(), "cannot create " + folder);
  std::ignore = files_in_the_way();

  // The name is fixed, so that the next export clears away what a killed one left.
  constexpr std::size_t kLongestStem = 200;
  hidden_ = plan_.folder / cat('.', cut_text(plan_.names.back(), kLongestStem), ".partial");
  if (::mkdir(hidden_.c_str(), 0777) != 0 && errno != EEXIST) cannot_write("into " + folder);
  Fd lock(::open(hidden_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!lock) fail_errno("cannot open ", in_quotes(hidden_.native()));
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail(ErrorCode::busy, "another export is writing ", label(plan_.names.size() - 1),
         ". Wait for it to end");
  lock_ = std::move(lock);
  for (const auto& entry : fs::directory_iterator(hidden_)) fs::remove(entry);
}

void Staging::clean_up() noexcept {
  open_.reset();
  std::error_code ignored;
  if (lock_) fs::remove_all(hidden_, ignored);
  for (const fs::path& folder : new_folders_) fs::remove(folder, ignored);
}

// Indices come first, so that no reader finds one whose files are gone.
std::vector<std::string> Staging::files_in_the_way() const {
  const std::set<std::string> names(plan_.names.begin(), plan_.names.end());
  std::vector<std::string> found;
  for (const auto& entry : fs::directory_iterator(plan_.folder)) {
    const std::string name = entry.path().filename();
    if (!names.contains(name) && !(plan_.is_stale && plan_.is_stale(name))) continue;
    if (!entry.is_symlink() && !entry.is_regular_file())
      fail(ErrorCode::invalid_argument, in_quotes(entry.path().native()),
           " is not a file. Choose another name");
    found.push_back(name);
  }
  std::sort(found.begin(), found.end());
  std::stable_partition(found.begin(), found.end(),
                        [](const std::string& name) { return name.ends_with(".json"); });
  if (!found.empty() && !plan_.overwrite) {
    fail(ErrorCode::invalid_argument, in_quotes((plan_.folder / found[0]).native()),
         " exists. Choose another name, or replace it with --overwrite");
  }
  return found;
}

std::string Staging::label(std::size_t file) const {
  return in_quotes((plan_.folder / plan_.names[file]).native());
}

void Staging::open(std::size_t file) {
  if (open_ && open_file_ == file) return;
  close();
  open_file_ = file;
  open_.reset(::open((hidden_ / cat(file)).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!open_) cannot_write(label(file));
}

void Staging::close() {
  if (open_ && ::close(open_.release()) != 0) cannot_write(label(open_file_));
}

void Staging::write(std::size_t file, std::uint64_t at, std::span<const std::byte> bytes) {
  open(file);
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(open_.get(), bytes.data(), bytes.size(), static_cast<off_t>(at));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) cannot_write(label(file));
    // The disk works while the next bytes are read, and the final sync has little left to do.
    ::sync_file_range(open_.get(), static_cast<off_t>(at), count,
                      count >= 1 << 20 ? SYNC_FILE_RANGE_WRITE : 0);
    at += count;
    bytes = bytes.subspan(count);
  }
}

void Staging::publish(const std::function<void()>& poll) {
  for (std::size_t file = 0; file < plan_.names.size(); ++file) {
    open(file);
    if (::fsync(open_.get()) != 0) cannot_write(label(file));
    poll();
  }
  close();

  Moves moves;
  std::vector<std::string> old = files_in_the_way();
  if (plan_.names.size() == 1 && old == plan_.names) old.clear();  // one rename replaces it
  for (std::size_t i = 0; i < old.size(); ++i) moves.add(plan_.folder / old[i], hidden_ / cat("old-", i));
  for (std::size_t file = 0; file < plan_.names.size(); ++file)
    moves.add(hidden_ / cat(file), plan_.folder / plan_.names[file]);
  moves.keep();
  open_disk(plan_.folder)->sync_directory(".");
  for (const fs::path& made : std::exchange(new_folders_, {})) open_disk(made)->sync_directory("..");
}

}  // namespace ckptd::exchange
