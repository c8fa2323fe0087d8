#pragma once

// Retention on a remote, in the order of a local removal: the records first, then what no record needs.

#include "remote/backlog.hpp"
#include "remote/survey.hpp"

namespace ckptd::remote {

struct Removal {
  struct Scope {
    bool retention = false;  // otherwise only what `ckpt rm` and `ckpt unpin` took away goes
    bool sweep = false;      // no other job can be uploading, so files that nothing needs are leftovers
  };

  // Notes what retention takes as dropped, so that nobody pins it while it goes.
  static Removal plan(Context& context, const Survey& survey, const Backlog& backlog, const Scope& scope);
  void carry_out(Context& context) const;
  [[nodiscard]] bool empty() const { return checkpoints.empty() && files.empty(); }

  std::set<CheckpointId> checkpoints;
  Paths files;  // other than their records
};

// On a remote that has real directories. It asks rclone only when the listing shows some.
void remove_empty_directories(Context& context, const Survey& survey);

}  // namespace ckptd::remote
