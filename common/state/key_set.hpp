#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ckptd {

// The `keys` that choose parts of a state. A key is a prefix of paths, which ends at a slash, or at a dot as
// within a module's keys. No keys choose everything. A question costs a binary search for each component of
// its path, however many keys there are.
class KeySet {
 public:
  explicit KeySet(std::span<const std::string> keys);

  // Whether the whole value at this path is chosen.
  [[nodiscard]] bool covers(std::string_view path) const;
  // Whether a key lies within a child of the container at this path.
  [[nodiscard]] bool leads_to_key(std::string_view path) const;
  // Whether every key is this path, or lies within a child of it.
  [[nodiscard]] bool holds_all(std::string_view path) const;
  // Whether the value at this path is chosen, or any part of it.
  [[nodiscard]] bool touches(std::string_view path) const;

  // The checkpoint has a value at this path, so the keys that cover it are no mistakes. Returns `covers`.
  bool note_found(std::string_view path);
  // The same for the keys within a container that is not looked into.
  void note_found_below(std::string_view path);
  // Throws not_found for the first key that was never noted.
  void require_all_found() const;

 private:
  struct Key {
    std::string text;
    std::size_t position;  // among the keys as they were given
  };
  struct Range {
    std::size_t begin, end;
  };

  [[nodiscard]] Range continuing(Range range, std::size_t offset, std::string_view more) const;
  [[nodiscard]] Range starting_with(std::string_view path, char separator) const;
  [[nodiscard]] Range below(std::string_view path) const;
  [[nodiscard]] std::vector<std::size_t> covering(std::string_view path) const;

  std::vector<Key> keys_;  // sorted, distinct and never empty
  std::vector<bool> found_;
};

}  // namespace ckptd
