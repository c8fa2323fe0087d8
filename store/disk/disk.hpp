#pragma once

// The store's one seam to the operating system. Paths are relative to a run's directory.
// Failures throw SystemError. All of it may be used from several threads, except that each IoQueue has one.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/os/fd.hpp"

namespace ckptd {

// On NFS and GlusterFS, a file that another node replaces or removes fails for those who have it open.
inline constexpr int kTriesAfterStaleHandle = 10;

class File {
 public:
  virtual ~File() = default;
  [[nodiscard]] virtual const std::string& label() const = 0;  // quoted, for messages
  virtual std::uint64_t size() = 0;
  // One call each, which may be short. They return a byte count or a negative errno.
  virtual std::int64_t read_some(std::uint64_t offset, std::span<std::byte> out) = 0;
  virtual std::int64_t write_some(std::uint64_t offset, std::span<const std::byte> in) = 0;
  // A hint that grows the file, since writes that extend one do not run in parallel. Returns whether it
  // worked.
  virtual bool preallocate(std::uint64_t size_bytes) = 0;
  virtual void truncate(std::uint64_t size_bytes) = 0;
  virtual void sync() = 0;
  virtual void close() = 0;  // NFS may report a full disk only here
  [[nodiscard]] virtual bool is_direct() const = 0;
  virtual void stop_direct() = 0;
};

struct IoRequest {
  File* file = nullptr;
  bool write = false;
  std::uint64_t offset = 0;
  std::span<std::byte> data;
  std::size_t tag = 0;
};

struct IoResult {
  std::size_t tag = 0;
  std::int64_t count = 0;  // as from read_some
};

// Requests finish in any order. The caller keeps within the depth, and reaps all before it destroys the
// queue.
class IoQueue {
 public:
  virtual ~IoQueue() = default;
  virtual void submit(const IoRequest& request) = 0;
  // Without `wait`, it is empty when nothing has finished.
  virtual std::optional<IoResult> reap(bool wait) = 0;
};

// Held until it is destroyed or its process dies. Other nodes may not see it: store/format/locks.hpp has one
// that they do.
class FileLock {
 public:
  virtual ~FileLock() = default;
  // False on a file system without locks.
  [[nodiscard]] virtual bool enforced() const = 0;
  // Leaves `note` for the next holder and returns the last holder's, or 0.
  virtual std::uint64_t swap_note(std::uint64_t note) = 0;
  // Throws when another process may have taken it meanwhile. Call it before each step that cannot be undone.
  virtual void confirm() {}
};

// Tells one directory from another on this node, under any path.
struct DirectoryId {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  auto operator<=>(const DirectoryId&) const = default;
  static DirectoryId of(int fd);
};

struct FreeSpace {
  std::uint64_t bytes = UINT64_MAX;
  std::uint64_t files = UINT64_MAX;
};

class Disk {
 public:
  virtual ~Disk() = default;
  // As the user knows it, or its new path once it has been renamed.
  [[nodiscard]] virtual std::string root() const = 0;

  // `direct` asks to bypass the page cache; transfers must then be aligned to kBlockBytes. Without it, a read
  // is not cut short by a size that is cached and out of date.
  virtual std::unique_ptr<File> open(const std::string& path, bool direct) = 0;    // null when it is missing
  virtual std::unique_ptr<File> create(const std::string& path, bool direct) = 0;  // must be new
  virtual std::unique_ptr<IoQueue> make_queue(unsigned depth) = 0;

  virtual std::optional<std::uint64_t> size_of(const std::string& path) = 0;  // empty when it is missing
  virtual std::vector<std::string> list(const std::string& directory) = 0;    // empty when it is missing
  virtual void make_directory(const std::string& path) = 0;                   // it may exist
  virtual void sync_directory(const std::string& path) = 0;
  // False when `to` is a directory that holds files.
  virtual bool rename(const std::string& from, const std::string& to) = 0;
  virtual bool link(const std::string& from, const std::string& to) = 0;    // false when `to` exists
  virtual void remove(const std::string& path) = 0;                         // it may be missing
  virtual void remove_directory(const std::string& path) = 0;               // only if it is empty
  virtual std::unique_ptr<FileLock> try_lock(const std::string& path) = 0;  // null when another holds it

  [[nodiscard]] virtual DirectoryId identity() const = 0;
  [[nodiscard]] virtual bool is_deleted() const = 0;
  // Whether that process of this node has the run open, as its session shows (store/disk/directory.hpp). True
  // when that cannot be told.
  [[nodiscard]] virtual bool is_open_in(std::int64_t /*pid*/) const { return true; }
  // Without limit when it is unknown. It may not reflect a quota.
  [[nodiscard]] virtual FreeSpace free_space() const { return {}; }
  // Whether other nodes may have it mounted too.
  [[nodiscard]] virtual bool may_be_shared() const = 0;
  // How it reads and writes, with the cause of any fallback.
  [[nodiscard]] virtual std::string describe_io() const = 0;

  bool exists(const std::string& path) { return size_of(path).has_value(); }
  [[nodiscard]] std::string label(const std::string& path) const;
};

enum class IoMode : std::uint8_t { automatic, io_uring, threads };

struct DiskOptions {
  IoMode io = IoMode::automatic;
  bool direct = true;
  std::uint32_t umask = 0;  // on top of the process's own
};

std::shared_ptr<Disk> open_disk(Fd directory, std::string root, const DiskOptions& options = {});

// Throws Error with ErrorCode::not_found when there is no such directory.
Fd open_directory(const std::string& path);

inline std::shared_ptr<Disk> open_disk(const std::string& path) {
  return open_disk(open_directory(path), path);
}

}  // namespace ckptd
