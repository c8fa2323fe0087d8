#include "exchange/input.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/os/limits.hpp"

namespace ckptd::exchange {
namespace {

std::string version_of(const struct stat& status) {
  return cat(status.st_ino, ' ', status.st_size, ' ', status.st_mtim.tv_sec, ' ', status.st_mtim.tv_nsec);
}

}  // namespace

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  struct stat status {};
  if (::stat(path_.c_str(), &status) != 0) {
    if (errno != ENOENT) fail_errno("cannot open ", in_quotes(path_));
    fail(ErrorCode::not_found, in_quotes(path_), " is missing. Check the name, or copy or download it again");
  }
  if (!S_ISREG(status.st_mode))
    fail(ErrorCode::invalid_argument, in_quotes(path_), " is not a regular file. Save its content to one");
  size_bytes_ = status.st_size;
  version_ = version_of(status);
}

void InputFile::changed() const {
  fail(ErrorCode::busy, in_quotes(path_), " changed while it was being read. Wait until it is complete");
}

Fd InputFile::open() const {
  Fd fd(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!fd || ::fstat(fd.get(), &status) != 0) fail_errno("cannot open ", in_quotes(path_));
  if (version_of(status) != version_) changed();
  return fd;
}

void InputFile::check_unchanged() const { open().reset(); }

void InputFile::read(const Fd& fd, std::uint64_t at, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(fd.get(), out.data(), out.size(), static_cast<off_t>(at));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_errno("cannot read ", in_quotes(path_));
    if (count == 0) changed();
    at += count;
    out = out.subspan(count);
  }
}

std::string InputFile::read_start(std::uint64_t count) const {
  std::string bytes(std::min(count, size_bytes_), '\0');
  read(open(), 0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string InputFile::read_text() const {
  if (size_bytes_ > limits::kDescriptionBytes)
    refuse_file(path_, cat("JSON may take ", format_bytes(limits::kDescriptionBytes), " at most"));
  return read_start(size_bytes_);
}

void refuse_file(const std::string& path, const std::string& fault) {
  fail(ErrorCode::corrupt, "cannot use ", in_quotes(path), ": ", fault,
       ". Correct it, or copy or download it again");
}

}  // namespace ckptd::exchange
