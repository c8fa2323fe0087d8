#pragma once

// What the simulated trainers have saved and have been told, and the checks of the run against that.

#include <map>
#include <set>
#include <stdexcept>

#include "ckptd/checkpointer.hpp"
#include "common/os/text.hpp"
#include "common/state/checkpoint_id.hpp"
#include "store/disk/disk.hpp"

namespace ckptd::test {

// Something acknowledged is lost, something wrong is restored, or the daemons are stuck.
struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void violated(const Parts&... parts) {
  throw Violation(cat(parts...));
}

// A number from the environment, for longer runs.
inline std::uint64_t setting(const char* variable, std::uint64_t otherwise) {
  const std::string text = environment(variable);
  return text.empty() ? otherwise : std::stoull(text);
}

inline bool says_state_is_lost(const Error& error) {
  return std::string_view(error.what()).find(" is lost: ") != std::string_view::npos;
}

class Model {
 public:
  static constexpr std::size_t kKeepLast = 2;

  // Gives the next save its serial number. Unless it `is_whole`, some rank never makes it.
  std::int64_t offer(std::int64_t step, std::uint32_t world_size, bool is_whole);
  [[nodiscard]] Value state_of(std::int64_t serial, std::uint32_t rank, std::uint32_t world_size) const;
  // Each rank then has a value of its own in place of a shard, as under DDP.
  bool is_data_parallel = false;

  void on_acknowledged(const CheckpointId& id, bool is_regular);
  // Retention was allowed to take these.
  void on_pruned(const std::vector<CheckpointId>& ids) { pruned_.insert(ids.begin(), ids.end()); }

  // These throw Violation. The first takes what each rank of a new job has restored as a new tree.
  void check_restore(const std::vector<std::optional<Restored>>& ranks) const;
  // For when the daemons are at rest or gone.
  void check(Disk& disk) const;
  void check_last_save_is_newest(Disk& disk) const;
  // Returns its serial number.
  std::int64_t check_state(const Restored& restored, std::uint32_t rank, std::uint32_t world_size) const;

 private:
  struct Offer {
    std::int64_t step;
    std::uint32_t world_size;
  };

  std::int64_t serial_ = 0;
  std::map<std::int64_t, Offer> whole_offers_;
  std::map<CheckpointId, bool> acknowledged_;  // with whether it is regular
  std::set<CheckpointId> pruned_;
};

}  // namespace ckptd::test
