#pragma once

// The messages between clients and the daemon. State never travels here: only descriptors and short notes.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ckptd/error.hpp"
#include "common/os/fd.hpp"
#include "common/os/process.hpp"
#include "common/os/wire.hpp"
#include "common/policy/triggers.hpp"
#include "common/policy/troubles.hpp"
#include "common/state/description.hpp"

namespace ckptd::protocol {

// Covers the messages and the layout of shared memory.
inline constexpr std::uint32_t kVersion = 3;

struct AttemptKey {
  std::uint32_t number = 0;
  std::uint64_t nonce = 0;
  CKPTD_FIELDS(number, nonce)
  bool operator==(const AttemptKey&) const = default;
};

// The state of a lease that kept a run from being opened. If it differs at the next try, its job is alive.
struct Sighting {
  std::uint32_t rank = 0;
  double renewed = 0;
  std::uint64_t progress = 0;  // of the writes for which it is held
  CKPTD_FIELDS(rank, renewed, progress)
};

enum class CaptureMode : std::uint8_t { blocking, overlap, device };

struct PeerConfig {
  std::uint32_t copies = 0;
  double max_rate = 0;      // of each node, in bytes a second; 0: no cap
  bool shares_disk = true;  // storage.shared
  CKPTD_FIELDS(copies, max_rate, shares_disk)
};

// The run's settings that the trainer's side applies.
struct ClientConfig {
  Schedule schedule;
  HealthConfig health;
  double overhead = 0.01;
  double timeout_s = 120;
  std::uint32_t copy_threads = 0;  // 0: by the number of cores
  CaptureMode capture = CaptureMode::blocking;
  PeerConfig peers;
  CKPTD_FIELDS(schedule, health, overhead, timeout_s, copy_threads, capture, peers)
};

// Whose snapshots a ring holds.
enum class Role : std::uint8_t {
  own,
  copy,          // another node's rank's, in memory alone
  durable_copy,  // the same, and they go to a folder of their own on this node's disk
};

// How a ring stands among the job's nodes.
struct Placement {
  Role role = Role::own;
  std::uint32_t nodes = 1;
  std::vector<std::uint32_t> node_ranks;  // with several nodes: the job's ranks on the owner's, in order
  bool is_copied = false;                 // the job can copy snapshots to other nodes
  std::uint32_t copies = 0;               // how many it is to make
  // The rest is for a job whose nodes each have the run on a disk of their own.
  bool own_disks = false;
  std::uint32_t job_size = 0;       // as in SnapshotHeader
  std::string uuid;                 // of the run, if some node knows it
  std::uint32_t after_attempt = 0;  // the newest that any node knows of
  std::optional<AttemptKey> lead;   // for the first rank of any directory but rank 0's: the attempt to begin
  CKPTD_FIELDS(role, nodes, node_ranks, is_copied, copies, own_disks, job_size, uuid, after_attempt, lead)
};

// ---- From a trainer

// Comes before Open in a job of several ranks. Answered with Introduced.
struct Inquire {
  std::string config_text;
  std::string config_name;
  CKPTD_FIELDS(config_text, config_name)
};

// Descriptors: the run's directory, a pidfd if `has_pidfd`, then any slots and segments that are handed back.
struct Open {
  std::string path;  // as the trainer knows it; used in messages only
  std::string run_id;
  std::string config_text;
  std::string config_name;
  std::string settings;    // JSON
  std::uint32_t rank = 0;  // these two count within the directory, as in SnapshotHeader
  std::uint32_t world_size = 1;
  std::uint32_t umask = 0;
  ProcessId process;
  bool has_pidfd = false;
  std::optional<AttemptKey> resume;  // set when the same trainer connects again
  Sighting seen;                     // from the last Retry
  std::optional<AttemptKey> join;    // for all ranks but the first: the attempt that it has begun
  Placement place;
  CKPTD_FIELDS(path, run_id, config_text, config_name, settings, rank, world_size, umask, process, has_pidfd,
               resume, seen, join, place)

  [[nodiscard]] std::uint32_t rank_in_job() const {
    return place.job_size != 0 ? place.node_ranks[rank] : rank;
  }
  [[nodiscard]] std::uint32_t size_of_job() const {
    return place.job_size != 0 ? place.job_size : world_size;
  }
};

// What a trainer's snapshots take.
struct Demand {
  std::uint64_t slot_bytes = 0;
  std::uint64_t held_bytes = 0;     // of the pool, for one snapshot
  std::uint64_t changed_bytes = 0;  // for each further one
  std::uint64_t extra_bytes = 0;    // for gaps and old snapshots, if the budget allows
  bool may_stream = true;
  CKPTD_FIELDS(slot_bytes, held_bytes, changed_bytes, extra_bytes, may_stream)

  [[nodiscard]] std::uint64_t least_pool_bytes(std::uint32_t slots) const {
    return held_bytes + (slots - 1) * changed_bytes;
  }
};

// What the memory budget allows a ring.
struct Grant {
  std::uint32_t slots = 0;  // 0: nothing has been granted
  std::uint64_t slot_bytes = 0;
  std::uint64_t pool_bytes = 0;
  bool streams = false;  // the pool is only a window
  std::string shortage;  // why it has fewer slots than ring.slots, or streams
  CKPTD_FIELDS(slots, slot_bytes, pool_bytes, streams, shortage)

  [[nodiscard]] bool covers(const Demand& demand) const {
    return slots > 0 && slot_bytes >= demand.slot_bytes &&
           (streams ? demand.may_stream : pool_bytes >= demand.least_pool_bytes(slots));
  }
  // Completes "a crash costs".
  [[nodiscard]] std::string_view crash_cost() const {
    if (streams) return "the steps since the last checkpoint";
    return slots == 1 ? "the steps since the last snapshot, each of which has to go to disk"
                      : "the step since the last save";
  }
};

// Asks for a new grant. A Ring comes before the reply, and again as each slot or segment is ready.
struct Reserve {
  Demand demand;
  std::optional<std::uint32_t> numa_node;
  CKPTD_FIELDS(demand, numa_node)
};

// Asks for the board on which this node's ranks compare their replicas. Answered with Seated.
struct TakeSeat {
  CKPTD_FIELDS()
};

// Asks for another ring of this run, for a restore or a follower. Answered with a Done that has its
// descriptors, or none if this daemon has no such ring.
struct Borrow {
  std::uint32_t rank = 0;
  std::optional<std::uint64_t> ring;  // from a Holding, in place of the rank
  CKPTD_FIELDS(rank, ring)
};

// Asks what all of this run's rings on the node hold, or what they hold of one step. Answered with Holdings.
struct ListHoldings {
  std::optional<CheckpointId> id;
  CKPTD_FIELDS(id)
};

// Empties those rings of the snapshots up to that attempt, which the user has taken out of the history.
struct Forget {
  std::uint32_t attempt = 0;
  CKPTD_FIELDS(attempt)
};

// Comes before an attempt's first capture. Answered with Begun.
struct Begin {
  std::uint32_t after_attempt = 0;  // when not 0, this attempt is over and the next is wanted
  std::optional<CheckpointId> parent;
  std::optional<AttemptKey> join;  // the attempt that rank 0 has begun
  CKPTD_FIELDS(after_attempt, parent, join)
};

// Says that a slot's state changed. It has no reply, and may be lost: the daemon also looks by itself.
// From the daemon, it says that an Open is still being worked on.
struct Wake {
  CKPTD_FIELDS()
};

// Answered once what is owed up to this snapshot is durable, or a write fails.
struct Flush {
  std::uint64_t sequence = 0;
  bool tidy = false;  // also wait for retention
  // Also answered once all that is left waits for other ranks, and they have made no progress for a while.
  bool unless_stalled = false;
  CKPTD_FIELDS(sequence, tidy, unless_stalled)
};

struct Damaged {
  std::vector<std::string> packs;
  CKPTD_FIELDS(packs)
};

// Replaces the list in run.json. Answered with Done.
struct NoteTroubles {
  Troubles troubles;
  CKPTD_FIELDS(troubles)
};

// Takes checkpoints out of the history, unless they are pinned. Answered at once: a tidy Flush waits for it.
struct Remove {
  std::vector<CheckpointId> ids;
  CKPTD_FIELDS(ids)
};

// Makes a checkpoint whole on disk, from the remote. Answered with Fetched, or after a second with a Retry,
// upon which the same is sent again.
struct Fetch {
  CheckpointId id;
  std::uint64_t token = 0;
  CKPTD_FIELDS(id, token)
};

// Answered once the remote has all that it should, the mark of a finished run included, or keeps failing.
struct Upload {
  std::optional<CheckpointId> finished_at;
  CKPTD_FIELDS(finished_at)
};

// Runs rclone once, for a trainer that moves its node's files itself. Answered with Done.
struct Transfer {
  enum class Verb : std::uint8_t { list, upload, download, remove };
  Verb verb = Verb::list;
  std::string local;   // below the run's directory: a folder, or for `list` the file that gets the listing
  std::string folder;  // below the run on the remote
  std::vector<std::string> paths;  // within both
  CKPTD_FIELDS(verb, local, folder, paths)
};

struct Close {
  std::optional<CheckpointId> finished_at;
  bool failed = false;  // the rank leaves its job early, which ends that job as a crash would
  CKPTD_FIELDS(finished_at, failed)
};

// ---- From a follower

// Asks for the newest snapshot that all of the node's ranks have captured. Descriptors: the run's directory.
// Answered with Offer once there is one, or after `wait_s` with an empty one. It ends the last lease.
struct Follow {
  std::string uuid;
  std::optional<CheckpointId> after;
  double wait_s = 0;
  double lease_s = 0;  // for how long the trainer should reuse other slots, if it can
  // A ring has room for one lease. So after losing one, a follower takes the oldest that others have.
  bool joins_lease = false;
  bool is_firm = false;  // see SlotLease
  CKPTD_FIELDS(uuid, after, wait_s, lease_s, joins_lease, is_firm)
};

// It has no reply.
struct EndLease {
  CKPTD_FIELDS()
};

// ---- From anyone

// Answered with a Done that holds JSON.
struct Status {
  CKPTD_FIELDS()
};

// Persists the newest snapshot of the run whose directory is attached, or of all runs.
struct Persist {
  CKPTD_FIELDS()
};

// Frees the ring of the closed run whose directory is attached.
struct Release {
  CKPTD_FIELDS()
};

struct Stop {
  bool force = false;  // even if snapshots cannot be written
  CKPTD_FIELDS(force)
};

// ---- Replies

struct Done {
  std::string text;
  CKPTD_FIELDS(text)
};

struct Failure {
  ErrorCode code = ErrorCode::daemon;
  std::string message;
  CKPTD_FIELDS(code, message)
};

// The run cannot be opened yet, but may be soon.
struct Retry {
  std::string why;
  Sighting seen;
  CKPTD_FIELDS(why, seen)
};

// Descriptors: the control page, then the ring's slots and segments.
struct Opened {
  AttemptKey attempt;
  ClientConfig config;
  std::vector<std::string> changed_settings;
  bool mirrored = false;            // the run has a remote, and its catalog is up to date
  std::uint32_t stale_attempt = 0;  // of snapshots that were dropped from the ring, as in Forget
  bool own_disks = false;
  std::string retention;  // with those, the job applies it: an encoded JobRetention
  CKPTD_FIELDS(attempt, config, changed_settings, mirrored, stale_attempt, own_disks, retention)
};

struct Introduced {
  std::uint64_t node = 0;  // alike for all that reach this daemon, and for its successors
  std::uint64_t host = 0;  // alike for all daemons that one power cut ends
  PeerConfig peers;
  CKPTD_FIELDS(node, host, peers)
};

// One snapshot in some ring.
struct Holding {
  std::uint64_t ring = 0;
  Role role = Role::own;
  SnapshotHeader header;  // numbered as in the job
  std::uint64_t sequence = 0;
  bool is_tentative = false;
  bool is_owed = false;
  bool is_durable = false;
  bool is_newest = false;  // in its ring
  CKPTD_FIELDS(ring, role, header, sequence, is_tentative, is_owed, is_durable, is_newest)
};

struct Holdings {
  std::vector<Holding> snapshots;
  CKPTD_FIELDS(snapshots)
};

// One rank's part of an Offer.
struct OfferedPart {
  std::uint64_t ring = 0;    // for a Borrow
  std::uint64_t blocks = 0;  // changes when that ring's slots or segments do
  std::uint64_t slot = 0;
  std::uint64_t sequence = 0;
  CKPTD_FIELDS(ring, blocks, slot, sequence)
};

struct Offer {
  CheckpointId id;
  std::uint64_t nonce = 0;
  std::vector<OfferedPart> parts;  // by rank
  bool is_live = false;            // its attempt goes on
  CKPTD_FIELDS(id, nonce, parts, is_live)
};

struct Begun {
  AttemptKey attempt;
  CKPTD_FIELDS(attempt)
};

// Descriptors: the board, unless the rank is alone on its node.
struct Seated {
  std::vector<std::uint32_t> ranks;  // by seat
  CKPTD_FIELDS(ranks)
};

struct Fetched {
  bool is_new = false;  // rather than mended
  bool changed = false;
  CKPTD_FIELDS(is_new, changed)
};

// ---- Events

// Descriptors: all of the ring's slots and segments, or none if an error kept the daemon from sending them.
struct Ring {
  Grant grant;
  std::string error;  // why granted memory could not be had
  CKPTD_FIELDS(grant, error)
};

struct Committed {
  std::uint64_t sequence = 0;
  std::string record;     // only its summary
  bool promoted = false;  // is regular, whatever its record says
  CKPTD_FIELDS(sequence, record, promoted)
};

struct WriteFailed {
  std::uint64_t sequence = 0;
  Failure failure;
  CKPTD_FIELDS(sequence, failure)
};

// The daemon exits in good order.
struct Goodbye {
  CKPTD_FIELDS()
};

// A Failure with request 0 ends the session.
using Body = std::variant<Open, Reserve, Begin, Wake, Flush, Damaged, Remove, Close, Status, Persist, Release,
                          Stop, Done, Failure, Retry, Opened, Begun, Ring, Committed, WriteFailed, Goodbye,
                          Fetch, Upload, Fetched, TakeSeat, Seated, Borrow, Inquire, Introduced, ListHoldings,
                          Holdings, Forget, Transfer, NoteTroubles, Follow, EndLease, Offer>;

struct Message {
  std::uint64_t request = 0;  // a reply repeats its request's number; events have 0
  Body body;
  std::vector<Fd> fds;
  CKPTD_FIELDS(request, body)
};

Failure failure_from(const std::exception_ptr& error);

}  // namespace ckptd::protocol
