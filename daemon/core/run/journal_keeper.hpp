#pragma once

#include <map>
#include <memory>

#include "daemon/core/run/lease_keeper.hpp"
#include "store/format/journal.hpp"

namespace ckptd {

// Writes a rank's journals, from its trainer's log and its commits. They share the lease's queue, so a lease
// that says that its attempt has ended comes after that attempt's last journal.
class JournalKeeper {
 public:
  JournalKeeper(const Services& services, const RunTarget& target, const TrainerLink& trainer,
                LeaseKeeper& lease)
      : services_(services), target_(target), trainer_(trainer), lease_(lease) {}

  void on_commit(const SnapshotHeader& header, const Journal::Writes& commit);
  // Writes what is new, every few seconds, and at once when no trainer will add to it.
  void advance(bool exiting);
  // For when the trainer is about to leave its attempt, which ends its log.
  void write_now();

 private:
  struct News {
    std::uint64_t nonce = 0;
    std::shared_ptr<const StepLog> log;  // null if it has not changed
    Journal::Writes writes;
  };

  void read_log();

  const Services& services_;
  const RunTarget& target_;
  const TrainerLink& trainer_;
  LeaseKeeper& lease_;
  std::map<std::uint32_t, News> news_;  // by attempt
  std::uint64_t read_version_ = 0;
  double written_at_s_ = 0;
  unsigned queued_ = 0;
};

}  // namespace ckptd
