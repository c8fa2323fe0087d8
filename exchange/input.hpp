#pragma once

// The files that an import reads.

#include <cstdint>
#include <span>
#include <string>

#include "common/os/fail.hpp"
#include "common/os/fd.hpp"

namespace ckptd::exchange {

// A regular file as it was first seen. It holds no descriptor, since a source may have thousands of files.
class InputFile {
 public:
  explicit InputFile(std::string path);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }

  // Throws when the file has changed.
  [[nodiscard]] Fd open() const;
  void check_unchanged() const;
  void read(const Fd& fd, std::uint64_t at, std::span<std::byte> out) const;
  // Fewer bytes when the file is shorter.
  [[nodiscard]] std::string read_start(std::uint64_t count) const;
  // All of a JSON file.
  [[nodiscard]] std::string read_text() const;

 private:
  [[noreturn]] void changed() const;

  std::string path_;
  std::uint64_t size_bytes_ = 0;
  std::string version_;
};

// Throws an error that names the file, its fault and the cure.
[[noreturn]] void refuse_file(const std::string& path, const std::string& fault);

// Puts the file's name to the faults that `parse` throws.
template <class Parse>
auto parse_file(const std::string& path, Parse parse) {
  try {
    return parse();
  } catch (const CorruptCheckpoint& error) {
    refuse_file(path, error.what());
  } catch (const Error& error) {
    fail(error.code(), "cannot use ", in_quotes(path), ": ", error.what());
  }
}

}  // namespace ckptd::exchange
