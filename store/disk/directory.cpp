#include "store/disk/directory.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>

#include "common/os/text.hpp"

namespace ckptd {
namespace {

// Empty when the directory is deleted, or /proc is missing.
std::string name_in_kernel(int directory) {
  std::array<char, PATH_MAX> buffer;
  const int before = errno;
  const ssize_t size = ::readlink(cat("/proc/self/fd/", directory).c_str(), buffer.data(), buffer.size());
  errno = before;
  const std::string_view name(buffer.data(), size > 0 ? static_cast<std::size_t>(size) : 0);
  return std::string(name.starts_with('/') && !name.ends_with(" (deleted)") ? name : "");
}

struct flock one_byte(short type, std::uint64_t number) {
  struct flock range {};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = static_cast<off_t>(number);
  range.l_len = 1;
  return range;
}

}  // namespace

DirectoryName::DirectoryName(int directory, std::string given)
    : directory_(directory), given_(std::move(given)), first_(name_in_kernel(directory)) {}

std::string DirectoryName::current() const {
  const std::string now = name_in_kernel(directory_);
  return now.empty() || now == first_ ? given_ : now;
}

void set_flag(int directory, std::uint64_t number, bool on) {
  struct flock range = one_byte(on ? F_RDLCK : F_UNLCK, number);
  ::fcntl(directory, F_OFD_SETLK, &range);
}

std::optional<bool> is_flagged(int directory, std::uint64_t number) {
  struct flock range = one_byte(F_WRLCK, number);
  if (::fcntl(directory, F_OFD_GETLK, &range) != 0) return std::nullopt;
  return range.l_type != F_UNLCK;
}

}  // namespace ckptd
