#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "daemon/core/base/kept_ring.hpp"
#include "daemon/core/base/ring.hpp"
#include "daemon/core/base/run_target.hpp"
#include "daemon/core/base/trainer_link.hpp"
#include "daemon/core/commit/persister.hpp"
#include "daemon/core/run/claim.hpp"
#include "daemon/core/run/journal_keeper.hpp"
#include "daemon/core/run/lease_keeper.hpp"
#include "daemon/core/run/opening.hpp"
#include "daemon/core/run/persist_timer.hpp"
#include "daemon/core/run/ring_keeper.hpp"
#include "daemon/core/upkeep/mirror.hpp"
#include "daemon/core/upkeep/node_transfers.hpp"
#include "daemon/core/upkeep/pruner.hpp"
#include "daemon/core/upkeep/scrubber.hpp"

namespace ckptd {

// One rank of a run as this daemon serves it. It lasts as long as its ring, through any number of trainers.
// It owns the parts that do the work, passes each of the trainer's requests to one of them, and is the node's
// only way to them.
class Run {
 public:
  using Until = Persister::Until;

  Run(const Services& services, DiskShare& share, std::uint64_t ring_key, DirectoryId directory);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  // ---- Its life

  // Claims the run for a trainer in the background, and then replies. Throws when a live job holds it.
  void attach(Opening opening, const Reply& reply);
  // The trainer closed the run or is gone. Its newest snapshot is then owed.
  void detach(bool crashed);
  // Takes over from the last daemon. If it throws, no background work has begun.
  void recover(KeptRing kept, const Config& daemon_config);
  // Takes the daemon's new settings, except for the ring, the triggers, the way of I/O and remote.url.
  void reconfigure(const Config& daemon_config);
  // Serves a request of the trainer that has the run open. Throws when it fails at once.
  void handle(const protocol::Body& request, const Reply& reply);
  // Does whatever the clock and the ring now call for, except starting a write.
  void advance(bool exiting);
  // `node_progress` changes while any run's writes advance. It counts for this run while that waits its turn.
  void publish_progress(std::uint64_t node_progress);

  [[nodiscard]] const DirectoryId& directory() const { return directory_; }
  [[nodiscard]] const std::string& label() const { return target_.label; }
  [[nodiscard]] bool is_recovering() const { return stage_ == Stage::recovering; }
  [[nodiscard]] bool is_open() const { return trainer_.is_open(); }
  [[nodiscard]] bool has_trainer() const { return trainer_.is_present(); }
  [[nodiscard]] bool is_owned_by(const Peer& peer) const { return trainer_.peer().get() == &peer; }
  // Whether all that the ring holds could be dropped without loss.
  [[nodiscard]] bool is_idle() const { return !has_trainer() && !persister_.owes(); }
  [[nodiscard]] double idle_since_s() const { return trainer_.changed_at_s(); }
  // Whether background work is under way or still to come. Until it is over, the Run must not be destroyed.
  [[nodiscard]] bool is_working() const;
  // Empty until the run has been opened or recovered.
  [[nodiscard]] std::optional<Value> status() const;
  // Changes while its writes, the other ranks' or its transfers advance.
  [[nodiscard]] std::uint64_t progress() const;

  // ---- For the other ranks on this node

  [[nodiscard]] const std::string& uuid() const { return target_.uuid; }
  [[nodiscard]] std::uint32_t rank() const { return target_.rank; }
  [[nodiscard]] const protocol::Open& request() const { return ring_keeper_.request(); }
  [[nodiscard]] bool is_copy() const { return target_.is_copy(); }
  [[nodiscard]] bool has_other_ranks() const { return target_.has_other_ranks(); }
  [[nodiscard]] const protocol::AttemptKey& attempt() const { return trainer_.attempt(); }
  void seat_trainer(std::shared_ptr<Seat> seat) { trainer_.set_seat(std::move(seat)); }

  // ---- For followers

  // Has the trainer send a Wake after its next snapshot.
  void await_snapshot() const {
    if (is_open()) trainer_.control().is_awaited = 1;
  }

  // ---- For the memory budget

  [[nodiscard]] const Ring& ring() const { return ring_; }
  [[nodiscard]] std::uint32_t configured_slots() const { return target_.config.slots; }
  [[nodiscard]] std::uint32_t wanted_slots(const protocol::Demand& demand) const;
  // Answers a Reserve that the budget has allowed.
  void reserve(const protocol::Reserve& request, protocol::Grant grant, const Reply& reply);
  // Does nothing unless the run is idle.
  void free_ring();
  // The same, but it first gives up snapshots that cannot be written and that a later attempt has superseded.
  void expire_ring();

  // ---- For the scheduling of writes

  // Owes the floor and all snapshots above it. Returns the newest one's sequence number, or 0.
  std::uint64_t owe_newest(Cause cause) { return persister_.owe_newest(cause); }
  // A deleted run counts as a failure only while its trainer can still use the snapshot, and not for an exit.
  void when_settled(std::uint64_t sequence, Until until, OnSettled on_settled);
  void start_write() { persister_.start_write(); }
  [[nodiscard]] bool owes(std::uint64_t up_to_sequence = UINT64_MAX, Until until = Until::durable) const {
    return persister_.owes(up_to_sequence, until);
  }
  [[nodiscard]] bool can_write() const { return persister_.can_write(); }
  [[nodiscard]] bool is_writing() const { return persister_.is_busy(); }
  [[nodiscard]] bool is_failing() const { return persister_.failure().has_value(); }
  [[nodiscard]] double write_began_at_s() const { return persister_.write_began_at_s(); }
  [[nodiscard]] std::uint64_t write_progress() const { return persister_.progress(); }

  // ---- For the shutdown

  // To be called again and again while the daemon stops. With `forced`, all uploads are given up.
  void prepare_exit(bool forced);
  // Uploads what is committed by now, and nothing later. Only the first call counts.
  void finish_uploads(std::uint64_t owed_up_to_sequence);
  [[nodiscard]] bool has_begun_last_uploads() const { return !mirror_.is_serving(); }
  [[nodiscard]] bool owes_uploads() const { return mirror_.owes(); }
  // Whether a failing disk or a last upload may keep the daemon from exiting for a long time.
  [[nodiscard]] bool delays_exit() const { return (is_failing() && owes()) || mirror_.is_finishing(); }

 private:
  // It only goes forwards. The trainers' coming and going is TrainerLink's life cycle.
  enum class Stage : std::uint8_t {
    unbound,     // no trainer has had the run yet, so there is no target
    recovering,  // it comes from the last daemon, and its lease is being taken back
    serving,
  };

  void bind(const Opening& opening, std::uint32_t deleting_attempt, std::uint32_t first_attempt);
  void on_claimed(Opening& opening, const RunClaim& claim, const Reply& reply);
  void resume_mirror();
  void keep_ring();
  void announce_ring(const std::string& error = {});

  void flush(const protocol::Flush& request, const Reply& reply);
  void begin(const protocol::Begin& request, const Reply& reply);
  void record_damage(const protocol::Damaged& request, const Reply& reply);
  void record_troubles(const protocol::NoteTroubles& request, const Reply& reply);
  void upload(const protocol::Upload& request, const Reply& reply);
  void close(const protocol::Close& request, const Reply& reply);

  const Services& services_;
  DirectoryId directory_;
  Stage stage_ = Stage::unbound;
  bool must_keep_ring_ = false;  // the last try failed
  // Each part holds references only to those above it.
  RunTarget target_;
  TrainerLink trainer_;
  Ring ring_;
  Pruner pruner_;
  Mirror mirror_;
  NodeTransfers transfers_;
  Scrubber scrubber_;
  Persister persister_;
  PersistTimer timer_;
  LeaseKeeper lease_;
  JournalKeeper journal_;
  RingKeeper ring_keeper_;
};

}  // namespace ckptd
