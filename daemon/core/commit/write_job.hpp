#pragma once

#include <memory>
#include <optional>

#include "common/ipc/slot.hpp"
#include "daemon/core/commit/committer.hpp"

namespace ckptd {

// One write of a snapshot that the daemon holds. The core fills in the first fields, `run` sets the others on
// a background thread, and the core reads those once it has ended.
struct WriteJob {
  enum class Fault : std::uint8_t {
    passing,      // a retry may work
    lasting,      // no retry can help
    run_deleted,  // the same, since there is no run to write to
    unreadable,   // nor is the snapshot of use to a restore
  };

  // Checks the snapshot and the run's directory, and then does the committer's work.
  void run(Pacer& pacer, const std::function<void(double)>& sleep_s);

  // Whether its trainer has stopped streaming it before it was durable.
  [[nodiscard]] bool is_withdrawn() const {
    return snapshot.streamed && !snapshot.durable && slot->window().is_closed != 0;
  }

  std::shared_ptr<Slot> slot;
  Segments pool;
  SlotState snapshot;        // as it was when the write began
  std::uint32_t world_size;  // by which the committer was chosen
  CommitWork work;
  RunTarget target;
  Deleter deleter;

  std::optional<SnapshotHeader> header;  // once it has been validated
  CommitResult result;
  bool remade_attempt = false;  // whose directory had been removed, with its leases
  // These two are for when `run` throws.
  Fault fault = Fault::passing;
  std::uint32_t newest_committed_attempt = 0;
};

}  // namespace ckptd
