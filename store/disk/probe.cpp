#include "store/disk/probe.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <cstdio>
#include <sstream>
#include <system_error>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/os/system.hpp"

namespace ckptd {
namespace {

std::string mount_type(int directory) {
  const std::string info = read_system_file(cat("/proc/self/fdinfo/", directory));
  const std::size_t at = info.find("mnt_id:");
  const std::string mount = at == std::string::npos ? "" : cat(std::atol(info.c_str() + at + 7), ' ');
  std::istringstream mounts(read_system_file("/proc/self/mountinfo"));
  for (std::string line; !mount.empty() && std::getline(mounts, line);) {
    if (!line.starts_with(mount)) continue;
    const std::size_t start = line.find(" - ") + 3;
    return line.substr(start, line.find(' ', start) - start);
  }
  return "unknown";
}

// A shortage says nothing about the file system, and whatever meets it next will name it.
bool is_shortage(int number) {
  return number == ENOSPC || number == EDQUOT || number == EFBIG || number == EMFILE || number == ENFILE ||
         number == ENOMEM;
}

// Each operation returns 0 or an errno, and builds on those before it.
class Trial {
 public:
  Trial(int directory, const std::string& root) : directory_(directory), root_(root) {}
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() {
    for (const char* name : {"/old", "/new", "/link"}) ::unlinkat(directory_, (folder_ + name).c_str(), 0);
    ::unlinkat(directory_, folder_.c_str(), AT_REMOVEDIR);
  }

  int make_directory() {
    if (::mkdirat(directory_, folder_.c_str(), 0700) == 0) return 0;
    if (errno == EACCES || errno == EROFS || errno == ENOENT)
      fail_errno("cannot write to ", in_quotes(root_));
    return errno;
  }

  int write_and_sync() {
    const Fd file = create("/old");
    return result(file && ::write(file.get(), "old", 3) == 3 && ::fsync(file.get()) == 0);
  }

  int write_out_of_order() {
    const Fd file = create("/new");
    return result(file && ::pwrite(file.get(), "end", 3, kBlockBytes) == 3 &&
                  ::pwrite(file.get(), "new", 3, 0) == 3 && ::ftruncate(file.get(), 3) == 0 &&
                  ::fsync(file.get()) == 0);
  }

  int refuse_second_creation() {
    if (create("/old")) return EOPNOTSUPP;
    return errno == EEXIST ? 0 : errno;
  }

  int rename_over_file() {
    if (::renameat(directory_, (folder_ + "/new").c_str(), directory_, (folder_ + "/old").c_str()) != 0)
      return errno;
    const Fd file(::openat(directory_, (folder_ + "/old").c_str(), O_RDONLY | O_CLOEXEC));
    std::array<char, 8> content{};
    if (!file || ::read(file.get(), content.data(), content.size() - 1) < 0) return errno;
    return std::string_view(content.data()) == "new" ? 0 : EIO;
  }

  int rename_directory() {
    const std::string moved = folder_ + "-moved";
    if (::renameat(directory_, folder_.c_str(), directory_, moved.c_str()) != 0) return errno;
    folder_ = moved;
    return 0;
  }

  int name_without_replacing() {
    const std::string from = folder_ + "/old";
    const std::string to = folder_ + "/link";
    if (::linkat(directory_, from.c_str(), directory_, to.c_str(), 0) == 0) return 0;
    const int number = errno;
    return ::renameat2(directory_, from.c_str(), directory_, to.c_str(), RENAME_NOREPLACE) == 0 ? 0 : number;
  }

 private:
  static int result(bool worked) { return worked ? 0 : errno; }
  [[nodiscard]] Fd create(const char* name) const {
    return Fd(::openat(directory_, (folder_ + name).c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  }

  int directory_;
  const std::string& root_;
  std::string folder_ = cat("probe.ckptd-tmp-", format_hex(random_u64()));
};

struct Operation {
  const char* name;
  int (Trial::*run)();
  std::string FileSystem::*lack = &FileSystem::lack;
};

constexpr std::array kOperations{
    Operation{"make a directory", &Trial::make_directory},
    Operation{"write and sync a file", &Trial::write_and_sync},
    Operation{"write a file out of order and shorten it", &Trial::write_out_of_order},
    Operation{"create a file only if it is new", &Trial::refuse_second_creation},
    Operation{"rename a file over another", &Trial::rename_over_file},
    Operation{"rename a directory", &Trial::rename_directory},
    // One rank may commit a checkpoint just as another gives it up, and exactly one of them must win.
    Operation{"make a hard link, or rename a file without replacing another", &Trial::name_without_replacing,
              &FileSystem::lack_among_ranks}};

}  // namespace

FileSystem probe_file_system(int directory, const std::string& root) {
  FileSystem found{mount_type(directory)};
  // No probe can detect this fault, so it is recognised by the file system's type.
  if (found.type == "fuse.rclone") {
    found.lack = "sync a file to its storage: rclone reports an fsync as done, and uploads the file later";
    return found;
  }
  Trial trial(directory, root);
  for (const Operation& operation : kOperations) {
    const int number = (trial.*operation.run)();
    if (number == 0) continue;
    if (!is_shortage(number))
      found.*operation.lack = cat(operation.name, ": ", std::generic_category().message(number));
    break;
  }
  return found;
}

void require_file_system(int directory, const std::string& root, std::uint32_t world_size) {
  const FileSystem found = probe_file_system(directory, root);
  const bool fits_one = found.lack.empty();
  if (fits_one && (world_size == 1 || found.lack_among_ranks.empty())) return;
  fail(ErrorCode::io, "cannot keep a run ", fits_one ? "of several ranks " : "", "in ", in_quotes(root),
       ", since its file system (", printable(found.type), ") cannot ",
       fits_one ? found.lack_among_ranks : found.lack, ". ",
       world_size == 1 ? kUseLocalDirectory : kUseClusterFileSystem);
}

}  // namespace ckptd
