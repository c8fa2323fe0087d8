#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "common/os/fd.hpp"

namespace ckptd::exchange {

// Files that get their names in a folder only when all are whole and synced. Until then they lie in a hidden
// folder within it. Without `publish`, everything is left as it was found.
class Staging {
 public:
  struct Plan {
    std::filesystem::path folder;
    std::vector<std::string> names;  // the one that readers open first comes last
    // Which other files are parts of an older export, and must not stay beside this one.
    std::function<bool(std::string_view)> is_stale;
    bool overwrite = false;
  };

  // Throws when files are in the way, or another export is writing the same ones.
  explicit Staging(Plan plan);
  Staging(const Staging&) = delete;
  ~Staging() { clean_up(); }

  // `file` is an index into the names.
  void write(std::size_t file, std::uint64_t at, std::span<const std::byte> bytes);
  void publish(const std::function<void()>& poll);

 private:
  void claim();
  void clean_up() noexcept;
  [[nodiscard]] std::vector<std::string> files_in_the_way() const;
  void open(std::size_t file);
  void close();
  [[nodiscard]] std::string label(std::size_t file) const;

  Plan plan_;
  std::vector<std::filesystem::path> new_folders_;  // innermost first
  std::filesystem::path hidden_;
  Fd lock_;
  Fd open_;  // one at a time, since there may be thousands
  std::size_t open_file_ = 0;
};

}  // namespace ckptd::exchange
