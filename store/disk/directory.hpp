#pragma once

// What can be done with a directory through its descriptor, whatever has become of its name.

#include <cstdint>
#include <optional>
#include <string>

namespace ckptd {

// Follows an open directory through renames, its parents' included. It never waits for a disk.
class DirectoryName {
 public:
  // `directory` must stay open. `given` is its name as the user knows it now.
  DirectoryName(int directory, std::string given);
  // The given name, until the directory moves. It leaves errno as it is.
  [[nodiscard]] std::string current() const;

 private:
  int directory_;
  std::string given_;
  std::string first_;  // the kernel's name for it at that time
};

// A flag is a shared lock on one byte of a directory, which this node's processes can see. It needs neither
// space nor write access, no copy of the directory has it, and it ends with the last copy of its descriptor.
void set_flag(int directory, std::uint64_t number, bool on);
// Whether another opening of the directory has set it. Empty where the file system cannot tell.
std::optional<bool> is_flagged(int directory, std::uint64_t number);

}  // namespace ckptd
