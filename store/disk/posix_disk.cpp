#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdio>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/os/system.hpp"
#include "store/disk/directory.hpp"
#include "store/disk/disk.hpp"
#include "store/disk/io_queues.hpp"

namespace ckptd {
namespace {

// Whether the file system, if it says, takes direct transfers aligned to kBlockBytes.
bool allows_direct(int fd) {
  // STATX_DIOALIGN and its two fields came with Linux 6.1, which a wheel's headers predate.
  constexpr unsigned kDirectAlignment = 0x2000;
  constexpr std::size_t kMemoryWord = 38, kOffsetWord = 39;
  struct statx info {};
  if (::statx(fd, "", AT_EMPTY_PATH, kDirectAlignment, &info) != 0 || (info.stx_mask & kDirectAlignment) == 0)
    return true;
#ifdef STATX_DIOALIGN
  static_assert(STATX_DIOALIGN == kDirectAlignment &&
                offsetof(struct statx, stx_dio_mem_align) == 4 * kMemoryWord &&
                offsetof(struct statx, stx_dio_offset_align) == 4 * kOffsetWord);
#endif
  const auto words = std::bit_cast<std::array<std::uint32_t, sizeof info / 4>>(info);
  return words[kOffsetWord] != 0 && words[kOffsetWord] <= kBlockBytes && words[kMemoryWord] <= kBlockBytes;
}

bool is_missing() { return errno == ENOENT || errno == ENOTDIR; }

// Another node may replace a file between the lookup of its name and the call that uses it.
template <class Call>
int despite_stale_handles(Call call) {
  int result = call();
  for (int tries = 1; result < 0 && errno == ESTALE && tries < kTriesAfterStaleHandle; ++tries)
    result = call();
  return result;
}

std::uint32_t type_of(int fd) {
  struct statfs info {};
  return ::fstatfs(fd, &info) == 0 ? static_cast<std::uint32_t>(info.f_type) : 0;
}

bool is_local(std::uint32_t type) {
  constexpr std::uint32_t kZfsMagic = 0x2fc12fc1;
  constexpr std::array<std::uint32_t, 8> kLocal{
      EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC,
      kZfsMagic,        TMPFS_MAGIC,     RAMFS_MAGIC,       OVERLAYFS_SUPER_MAGIC};
  return std::find(kLocal.begin(), kLocal.end(), type) != kLocal.end();
}

constexpr std::uint32_t kFuseMagic = 0x65735546;

class PosixFile final : public KernelFile {
 public:
  PosixFile(Fd fd, std::string label, bool direct, std::shared_ptr<std::atomic<bool>> direct_refused)
      : fd_(std::move(fd)), label_(std::move(label)), direct_refused_(std::move(direct_refused)) {
    if (!direct || *direct_refused_) return;
    direct_ = allows_direct(fd_.get()) && ::fcntl(fd_.get(), F_SETFL, O_DIRECT) == 0;
    if (!direct_) *direct_refused_ = true;
  }

  // FUSE ends a cached read at the size that it remembers, which may be that of a file since replaced.
  void read_past_cache() { uncached_ = ::fcntl(fd_.get(), F_SETFL, O_DIRECT) == 0; }

  [[nodiscard]] int fd() const override { return fd_.get(); }
  [[nodiscard]] const std::string& label() const override { return label_; }
  [[nodiscard]] bool is_direct() const override { return direct_; }

  void stop_direct() override {
    if (::fcntl(fd_.get(), F_SETFL, 0) != 0) fail_errno("cannot turn off direct I/O for ", label_);
    direct_ = false;
    *direct_refused_ = true;
  }
  std::uint64_t size() override {
    struct statx info {};
    if (::statx(fd_.get(), "", AT_EMPTY_PATH | (uncached_ ? AT_STATX_FORCE_SYNC : 0), STATX_SIZE, &info) != 0)
      fail_errno("cannot inspect ", label_);
    return info.stx_size;
  }
  std::int64_t read_some(std::uint64_t offset, std::span<std::byte> out) override {
    const ssize_t count = ::pread(fd_.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINVAL && uncached_.exchange(false) && ::fcntl(fd_.get(), F_SETFL, 0) == 0)
      return read_some(offset, out);  // it wants direct reads aligned
    return count < 0 ? -errno : count;
  }
  std::int64_t write_some(std::uint64_t offset, std::span<const std::byte> in) override {
    const ssize_t count = ::pwrite(fd_.get(), in.data(), in.size(), static_cast<off_t>(offset));
    return count < 0 ? -errno : count;
  }
  bool preallocate(std::uint64_t size_bytes) override {
    return ::fallocate(fd_.get(), 0, 0, static_cast<off_t>(size_bytes)) == 0;
  }
  void truncate(std::uint64_t size_bytes) override {
    if (::ftruncate(fd_.get(), static_cast<off_t>(size_bytes)) != 0) fail_errno("cannot resize ", label_);
  }
  void sync() override {
    if (::fsync(fd_.get()) != 0) fail_errno("cannot sync ", label_);
  }
  void close() override {
    if (::close(fd_.release()) != 0 && errno != EINTR) fail_errno("cannot finish writing ", label_);
  }

 private:
  Fd fd_;
  std::string label_;
  std::atomic<bool> direct_ = false;
  std::atomic<bool> uncached_ = false;
  std::shared_ptr<std::atomic<bool>> direct_refused_;
};

// 0 once the file is removed. When that cannot be told, it is 1.
nlink_t links_to(const Fd& file) {
  struct stat info {};
  return ::fstat(file.get(), &info) == 0 ? info.st_nlink : 1;
}

// The flag that a lock's holder sets on the lock's directory: FNV-1a of its name, cut to fit a file offset.
std::uint64_t flag_of_lock(std::string_view name) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : name) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  return hash >> 2;
}

class PosixLock final : public FileLock {
 public:
  PosixLock(Fd flagged, Fd fd, bool enforced)
      : flagged_(std::move(flagged)), fd_(std::move(fd)), enforced_(enforced) {}
  [[nodiscard]] bool enforced() const override { return enforced_; }

  void confirm() override {
    if (links_to(fd_) == 0) fail(ErrorCode::io, "the run's lock file was removed while it was held");
  }

  std::uint64_t swap_note(std::uint64_t note) override {
    std::uint64_t last = 0;
    if (::pread(fd_.get(), &last, sizeof last, 0) != sizeof last) last = 0;
    // On a full disk it empties the file instead, which also tells the next holder that its view is stale.
    if (::pwrite(fd_.get(), &note, sizeof note, 0) != sizeof note && ::ftruncate(fd_.get(), 0) != 0) {
      fail_errno("cannot write to the run's lock file");
    }
    return last;
  }

 private:
  Fd flagged_;
  Fd fd_;
  bool enforced_;
};

class PosixDisk final : public Disk {
 public:
  PosixDisk(Fd directory, std::string root, const DiskOptions& options)
      : directory_(std::move(directory)), name_(directory_.get(), std::move(root)), options_(options) {}

  [[nodiscard]] std::string root() const override { return name_.current(); }

  std::unique_ptr<File> open(const std::string& path, bool direct) override {
    Fd fd = open_at(path, O_RDONLY);
    if (!fd && is_missing() && refresh_way_to(path)) fd = open_at(path, O_RDONLY);
    if (!fd && is_missing()) return nullptr;
    if (!fd) fail_errno("cannot open ", label(path));
    auto file =
        std::make_unique<PosixFile>(std::move(fd), label(path), direct && options_.direct, direct_refused_);
    if (!direct && type_ == kFuseMagic) file->read_past_cache();
    return file;
  }

  std::unique_ptr<File> create(const std::string& path, bool direct) override {
    Fd fd = open_at(path, O_WRONLY | O_CREAT | O_EXCL);
    if (!fd) fail_errno("cannot create ", label(path));
    return std::make_unique<PosixFile>(std::move(fd), label(path), direct && options_.direct,
                                       direct_refused_);
  }

  std::unique_ptr<IoQueue> make_queue(unsigned depth) override {
    if (options_.io == IoMode::threads) return make_thread_queue(depth);
    try {
      auto queue = make_uring_queue(depth);
      uring_errno_ = 0;
      return queue;
    } catch (const SystemError& error) {
      if (options_.io == IoMode::io_uring) fail(ErrorCode::io, error.what(), ". Set storage.io to \"auto\"");
      uring_errno_ = error.number();
      return make_thread_queue(depth);
    }
  }

  std::optional<std::uint64_t> size_of(const std::string& path) override {
    struct stat info {};
    const auto found = [&] {
      return despite_stale_handles([&] { return ::fstatat(directory_.get(), path.c_str(), &info, 0); }) == 0;
    };
    if (!found() && !(is_missing() && refresh_way_to(path) && found())) {
      if (!is_missing()) fail_errno("cannot inspect ", label(path));
      return std::nullopt;
    }
    if (type_ != kFuseMagic || !S_ISREG(info.st_mode)) return info.st_size;
    // A FUSE file system may remember a file long after another node has removed it. Opening it asks the
    // server.
    try {
      const auto file = open(path, false);
      return file ? std::optional(file->size()) : std::nullopt;
    } catch (const SystemError& error) {
      if (error.number() == ENOENT) return std::nullopt;
      return info.st_size;  // it may be unreadable, or have been replaced just now
    }
  }

  std::vector<std::string> list(const std::string& directory) override {
    Fd fd = open_at(directory, O_RDONLY | O_DIRECTORY);
    if (!fd && is_missing()) return {};
    const std::unique_ptr<DIR, int (*)(DIR*)> stream(fd ? ::fdopendir(fd.get()) : nullptr, ::closedir);
    if (!stream) fail_errno("cannot list ", label(directory));
    fd.release();
    std::vector<std::string> names;
    while (true) {
      errno = 0;
      const dirent* entry = ::readdir(stream.get());
      if (entry == nullptr && errno != 0) fail_errno("cannot list ", label(directory));
      if (entry == nullptr) return names;
      const std::string_view name = entry->d_name;
      if (name != "." && name != "..") names.emplace_back(name);
    }
  }

  void make_directory(const std::string& path) override {
    if (::mkdirat(directory_.get(), path.c_str(), 0777 & ~options_.umask) != 0 && errno != EEXIST) {
      fail_errno("cannot create ", label(path));
    }
  }

  void sync_directory(const std::string& path) override {
    const Fd fd = open_at(path, O_RDONLY | O_DIRECTORY);
    if (!fd && errno == EACCES && path == "..") return;  // a parent need not be readable
    // EINVAL comes from file systems that have no way, and no need, to sync a directory.
    if (!fd || (::fsync(fd.get()) != 0 && errno != EINVAL)) fail_errno("cannot sync ", label(path));
  }

  bool rename(const std::string& from, const std::string& to) override {
    if (::renameat(directory_.get(), from.c_str(), directory_.get(), to.c_str()) == 0) return true;
    const int number = errno;
    if (!exists(from) && exists(to)) return true;  // NFS may report a failure after doing it
    if (number == ENOTEMPTY || number == EEXIST) return false;
    throw SystemError(number, cat("cannot rename ", label(from), " to ", in_quotes(to)));
  }

  bool link(const std::string& from, const std::string& to) override {
    if (::linkat(directory_.get(), from.c_str(), directory_.get(), to.c_str(), 0) == 0) return true;
    const int number = errno;
    struct stat info {};
    if (::fstatat(directory_.get(), from.c_str(), &info, 0) == 0 && info.st_nlink > 1)
      return true;  // NFS may report a failure after making the link
    if (number == EEXIST) return false;
    if (number != EPERM && number != EOPNOTSUPP && number != ENOSYS)
      throw SystemError(number, cat("cannot create ", label(to)));
    if (::renameat2(directory_.get(), from.c_str(), directory_.get(), to.c_str(), RENAME_NOREPLACE) == 0)
      return true;
    if (errno == EEXIST) return false;
    // Only one rank may open such a run (store/disk/probe.hpp), and its lease keeps other writers out.
    return !exists(to) && rename(from, to);
  }

  void remove(const std::string& path) override {
    if (::unlinkat(directory_.get(), path.c_str(), 0) != 0 && !is_missing())
      fail_errno("cannot remove ", label(path));
  }

  void remove_directory(const std::string& path) override {
    if (::unlinkat(directory_.get(), path.c_str(), AT_REMOVEDIR) != 0 && !is_missing() &&
        errno != ENOTEMPTY && errno != EEXIST) {
      fail_errno("cannot remove ", label(path));
    }
  }

  // A copy made with hard links shares the file with its original, so its flock may be the other run's.
  // Directories are never shared: a flag on the file's directory tells whether the holder is of this run.
  std::unique_ptr<FileLock> try_lock(const std::string& path) override {
    const std::size_t name_at = path.rfind('/') + 1;
    Fd parent = open_at(path.substr(0, name_at) + ".", O_RDONLY | O_DIRECTORY);
    if (!parent) fail_errno("cannot open ", label(path));
    const std::uint64_t flag = flag_of_lock(path.substr(name_at));
    set_flag(parent.get(), flag, true);
    const auto has_rival = is_flagged(parent.get(), flag);
    if (has_rival == true) return nullptr;
    Fd fd = open_at(path, O_RDWR | O_CREAT);
    if (!fd) fail_errno("cannot open ", label(path));
    const bool stays_shared = has_rival == false && links_to(fd) > 1 && !replace_with_empty(path, fd);
    const bool locked = ::flock(fd.get(), LOCK_EX | LOCK_NB) == 0;
    if (!locked && (errno == EWOULDBLOCK || errno == EINTR) && !stays_shared) return nullptr;
    return std::make_unique<PosixLock>(std::move(parent), std::move(fd), locked || stays_shared);
  }

  [[nodiscard]] DirectoryId identity() const override { return DirectoryId::of(directory_.get()); }

  [[nodiscard]] bool is_deleted() const override {
    struct stat info {};
    return ::fstat(directory_.get(), &info) == 0 ? info.st_nlink == 0 : errno == ESTALE || errno == ENOENT;
  }

  [[nodiscard]] bool is_open_in(std::int64_t pid) const override {
    // Opened anew, since `directory_` may be a copy of the very descriptor that has the flag.
    const Fd fresh = open_at(".", O_RDONLY | O_DIRECTORY);
    return is_flagged(fresh.get(), static_cast<std::uint64_t>(pid)).value_or(true);
  }

  [[nodiscard]] FreeSpace free_space() const override {
    struct statfs info {};
    FreeSpace space;
    if (::fstatfs(directory_.get(), &info) != 0) return space;
    // A total of 0 means that the file system does not count them.
    if (info.f_blocks > 0) space.bytes = info.f_bavail * static_cast<std::uint64_t>(info.f_frsize);
    if (info.f_files > 0) space.files = info.f_ffree;
    return space;
  }

  [[nodiscard]] bool may_be_shared() const override { return !is_local(type_); }

  [[nodiscard]] std::string describe_io() const override {
    std::string engine = options_.io == IoMode::threads ? "threads" : "io_uring";
    if (const int number = uring_errno_; number != 0) {
      engine = cat("threads (", SystemError(number, "io_uring is unavailable").what(), ")");
    }
    if (*direct_refused_) return engine + ", buffered (the file system refuses direct I/O)";
    return engine + (options_.direct ? ", direct" : ", buffered");
  }

 private:
  [[nodiscard]] Fd open_at(const std::string& path, int flags) const {
    return Fd(despite_stale_handles(
        [&] { return ::openat(directory_.get(), path.c_str(), flags | O_CLOEXEC, 0666 & ~options_.umask); }));
  }

  // Puts a new file in the place of `file`. False when that cannot be done, as on a full disk.
  bool replace_with_empty(const std::string& path, Fd& file) {
    const std::string staged = cat(path, ".ckptd-tmp-", format_hex(random_u64()));
    Fd fresh = open_at(staged, O_RDWR | O_CREAT | O_EXCL);
    if (!fresh) return false;
    if (::renameat(directory_.get(), staged.c_str(), directory_.get(), path.c_str()) != 0) {
      remove(staged);
      return false;
    }
    file = std::move(fresh);
    return true;
  }

  // NFS remembers for up to a minute that a name is missing, unless its directory is opened again.
  [[nodiscard]] bool refresh_way_to(const std::string& path) const {
    if (type_ != NFS_SUPER_MAGIC) return false;
    static_cast<void>(open_at(".", O_RDONLY | O_DIRECTORY));
    for (std::size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1))
      static_cast<void>(open_at(path.substr(0, end), O_RDONLY | O_DIRECTORY));
    return true;
  }

  Fd directory_;
  std::uint32_t type_ = type_of(directory_.get());
  DirectoryName name_;
  DiskOptions options_;
  std::atomic<int> uring_errno_ = 0;
  std::shared_ptr<std::atomic<bool>> direct_refused_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace

DirectoryId DirectoryId::of(int fd) {
  struct stat info {};
  if (::fstat(fd, &info) != 0) fail_errno("cannot inspect the run's directory");
  if (!S_ISDIR(info.st_mode)) fail(ErrorCode::invalid_argument, "a run must be a directory");
  return {info.st_dev, info.st_ino};
}

std::string Disk::label(const std::string& path) const { return in_quotes(cat(root(), "/", path)); }

std::shared_ptr<Disk> open_disk(Fd directory, std::string root, const DiskOptions& options) {
  return std::make_shared<PosixDisk>(std::move(directory), std::move(root), options);
}

Fd open_directory(const std::string& path) {
  Fd fd(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!fd && errno == ENOENT) fail(ErrorCode::not_found, "there is no directory ", in_quotes(path));
  if (!fd) fail_errno("cannot open the directory ", in_quotes(path));
  return fd;
}

}  // namespace ckptd
