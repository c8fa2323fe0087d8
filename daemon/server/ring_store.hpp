#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/base/kept_ring.hpp"

namespace ckptd {

// Mirrors the rings in systemd's descriptor store.
//
// A ring is its slots, its directory, its trainer's pidfd, and a note that names them. A change stores the
// new parts, then the new note, and only then removes the old, so a daemon may die at any point of it.
class RingStore {
 public:
  // With a capacity of 0 it keeps nothing.
  explicit RingStore(std::size_t capacity) : capacity_(capacity) {}

  // The rings among what the last daemon left. All else leaves the store.
  std::vector<KeptRing> recover(const std::map<std::string, Fd>& stored);
  void keep(const KeptRing& ring);
  void drop(std::uint64_t key);
  void clear();
  [[nodiscard]] bool is_enabled() const { return capacity_ > 0; }

 private:
  void sweep();  // removes what no ring needs

  std::size_t capacity_;
  std::uint64_t generation_ = 0;
  std::map<std::uint64_t, std::set<std::string>> names_;  // by ring; ranks share their directory
  std::set<std::string> stored_;
};

}  // namespace ckptd
