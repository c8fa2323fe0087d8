#pragma once

// One life of a job, and the lease that keeps a second job out of its run.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/os/process.hpp"
#include "common/state/description.hpp"
#include "store/disk/disk.hpp"
#include "store/format/locks.hpp"

namespace ckptd {

// While other ranks wait for its part, a daemon renews its lease this often. So once a job is over, a few
// seconds of silence tell a lost node from a live one.
inline constexpr double kBusyLeaseRenewal_s = 2;
inline constexpr double kSilence_s = 5;

// One rank's lease: attempts/N/attempt.json for rank 0, and rank-R.json for the others.
struct Attempt {
  enum class State : std::uint8_t {
    live,
    draining,  // the trainer is gone, and its daemon still writes
    closed,
    crashed,  // the trainer died or failed, and its daemon outlived it, so no snapshot was lost
  };

  std::uint32_t number = 0;
  std::uint64_t nonce = 0;
  std::optional<CheckpointId> parent;
  ProcessId trainer;
  std::uint64_t directory_inode = 0;
  double started = 0;
  double renewed = 0;
  State state = State::live;
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  std::uint64_t progress = 0;  // changes while its daemon's work for it advances

  [[nodiscard]] bool ended() const { return state >= State::closed; }
  // Empty when it is missing or damaged.
  static std::optional<Attempt> read(Disk& disk, std::uint32_t number, std::uint32_t rank = 0);
};

// The highest number that an attempt or a checkpoint of this run has, or 0.
std::uint32_t newest_attempt(Disk& disk);

enum class Holder : std::uint8_t {
  nobody,
  trainer,    // alive, on this node
  daemon,     // still writing what a departed trainer left
  elsewhere,  // renewed lately on another node; only time tells whether it still lives
};
// How long a lease on another node counts without being renewed.
enum class Lapse : std::uint8_t {
  usual,
  early,  // for a job that is over, while the next one waits
};
// A process that opens a run again has closed its older handle, so `asker` does not count as a holder.
Holder holder_of(Disk& disk, const Attempt& attempt, double now, Lapse lapse = Lapse::usual,
                 const ProcessId& asker = {});

// The first of the newest attempt's leases that somebody holds.
std::optional<Attempt> live_attempt(Disk& disk, double now);

// Whether a trainer may still use the run. Without one, it may yet be held by daemons that are writing.
bool has_trainer(Disk& disk, double now);
// Whether only such daemons hold it. They may be waiting for space, so checkpoints can be removed beside
// them.
inline bool is_draining(Disk& disk, double now) { return live_attempt(disk, now) && !has_trainer(disk, now); }

// A lease that keeps a new job from opening the run.
struct Obstacle {
  Attempt lease;
  Holder holder;
  bool job_is_over;  // some rank's trainer has died or failed, so the job can capture no further step
};
std::optional<Obstacle> find_obstacle(Disk& disk, std::uint32_t number, double now, const ProcessId& asker);

// Tells the attempt's daemons that a new job waits for them, so that they stop waiting for lost nodes.
void announce_successor(Disk& disk, std::uint32_t number);
bool has_successor(Disk& disk, std::uint32_t number);

// Names a rank whose trainer has gone, or whose node has been silent for `silence_s`. Empty if there is none.
std::string describe_missing_rank(Disk& disk, std::uint32_t number, std::uint32_t own_rank, double now,
                                  double silence_s);

// How long the run's recent attempts lived, and how many of them lost their node or daemon.
struct Exposure {
  double seconds = 0;
  std::uint32_t losses = 0;
};
Exposure read_exposure(Disk& disk, std::uint32_t before_attempt);

class Lease {
 public:
  // Creates attempt `attempt.number`. Empty when another process was first.
  static std::optional<Lease> begin(std::shared_ptr<Disk> disk, const Attempt& attempt);
  // Adds a rank to an attempt that rank 0 has created. Throws when that cannot be seen from here.
  static Lease join(std::shared_ptr<Disk> disk, const Attempt& attempt,
                    const std::function<void()>& on_wait = {});
  // Takes up an attempt whose daemon went away. Throws when the run has moved on.
  static Lease resume(std::shared_ptr<Disk> disk, std::uint32_t number, std::uint64_t nonce,
                      std::uint32_t rank, double now);

  [[nodiscard]] const Attempt& attempt() const { return attempt_; }
  void set_parent(const std::optional<CheckpointId>& parent) { attempt_.parent = parent; }
  void renew(Attempt::State state, double now, std::uint64_t progress = 0);
  // Takes the lock again if its file was removed.
  void keep_locked();

 private:
  Lease(std::shared_ptr<Disk> disk, Attempt attempt, std::unique_ptr<FileLock> lock)
      : disk_(std::move(disk)), attempt_(std::move(attempt)), lock_(std::move(lock)) {}

  std::shared_ptr<Disk> disk_;
  Attempt attempt_;
  std::unique_ptr<FileLock> lock_;
};

// Writes the lease's last state, unless its directory is gone or is another job's by now. It needs no lock.
void record_ending(Disk& disk, const Attempt& attempt);

// Makes an attempt's directory again if it was removed, provided that the run is still the one of that UUID.
// Returns whether it did.
bool remake_attempt(Disk& disk, const std::string& uuid, std::uint32_t number);

// Whether the directory still knows of the snapshot's attempt and, if it was committed, of its checkpoint.
bool knows_snapshot(Disk& disk, const SnapshotHeader& snapshot, bool durable);

// Whether a later attempt exists. It looks by name, since listings may lag.
bool is_superseded(Disk& disk, std::uint32_t attempt);
// Throws when that later attempt, or by now this one, is another job's.
void check_not_taken_over(Disk& disk, const Attempt& attempt);

}  // namespace ckptd
