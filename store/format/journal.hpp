#pragma once

// attempts/N/journal-R: what one rank's attempt did and cost, in at most 64 KiB. Only `ckpt report` needs it.
//
// The daemon writes it every few seconds, and before the lease says that the attempt has ended. So it is
// complete after a trainer's crash, and some seconds short after the loss of a node. An attempt that passed
// no step has none, and nor do those of format version 1. R is the rank within the directory, as for leases.

#include <optional>
#include <string>
#include <vector>

#include "common/ipc/step_log.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

struct Journal {
  // An alarm, or with Cause::none a rollback from this step.
  struct Event {
    std::int64_t step = 0;
    double time = 0;
    Cause cause = Cause::none;
    std::string text;  // what the trainer was told, which may hold names of tensors
    CKPTD_FIELDS(step, time, cause, text)
  };
  struct Commit {
    std::int64_t step = 0;
    double time = 0;
    Cause cause = Cause::none;
    CKPTD_FIELDS(step, time, cause)
  };
  // Of whole checkpoints, also those that retention has removed. Only the directory's rank 0 counts them.
  struct Writes {
    std::uint64_t checkpoints = 0;
    std::uint64_t raw_bytes = 0;
    std::uint64_t written_bytes = 0;
    double write_s = 0;
    std::vector<Commit> commits;  // an even sample of them, in order, once there are over kCommits
    CKPTD_FIELDS(checkpoints, raw_bytes, written_bytes, write_s, commits)

    static constexpr std::size_t kCommits = 256;
    void add(const Writes& more);
  };

  std::uint64_t nonce = 0;  // of the attempt
  std::uint32_t rank_in_job = 0;
  StepTotals totals;
  // These two are kept by the directory's rank 0 alone. All ranks have the same alarms and rollbacks.
  std::vector<StepSpan> spans;  // by rising step; none is empty
  std::vector<Event> events;    // the last StepLog::kEvents, oldest first
  Writes writes;
  CKPTD_FIELDS(nonce, rank_in_job, totals, spans, events, writes)

  // Replaces the trainer's part. The log may be torn, or hold anything: what cannot be is left out.
  void take_from(const StepLog& log, bool with_details);

  // Both throw CorruptCheckpoint. Their results have known causes and sources, finite times and steps in
  // order.
  static Journal parse(std::string_view bytes, std::string_view label);
  static std::optional<Journal> read(Disk& disk, std::uint32_t attempt,
                                     std::uint32_t rank);  // empty if missing
  [[nodiscard]] std::string serialize() const;
  // It is not synced.
  void write(Disk& disk, std::uint32_t attempt, std::uint32_t rank) const;
};

}  // namespace ckptd
