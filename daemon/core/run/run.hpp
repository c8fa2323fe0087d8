#pragma once

#include <memory>
#include <optional>

#include "daemon/core/base/kept_ring.hpp"
#include "daemon/core/commit/persister.hpp"
#include "daemon/core/commit/request_listener.hpp"
#include "daemon/core/run/run_lease.hpp"
#include "daemon/core/upkeep/mirror.hpp"
#include "daemon/core/upkeep/scrubber.hpp"

namespace ckptd {

// What has been learnt from an Open, before the run is known.
struct Opening {
  protocol::Open request;
  Config config;
  std::vector<Fd> slots;
  std::shared_ptr<Disk> disk;
  RunFile file;
  DirectoryId directory;
  std::shared_ptr<const Fd> directory_fd;
  std::shared_ptr<const Fd> pidfd;           // may be null
  std::shared_ptr<remote::Monitor> monitor;  // set when the remote is to be read before the run opens
  std::optional<std::uint32_t> newest_remote_attempt;

  // Blocks, the first time. An empty directory becomes the remote's run.
  std::uint32_t read_remote(std::uint32_t unwritten_attempt = 0);
};

// One rank of a run as this daemon serves it: its ring, the trainer that owns it if any, and its way to the
// disk.
class Run {
 public:
  Run(const Services& services, DiskShare& share, std::uint64_t ring_key, DirectoryId directory);

  void attach(Opening opening, const Reply& reply);
  // Takes over from the last daemon. If it throws, no background work has begun.
  void recover(KeptRing kept, const Config& config);
  // The trainer closed the run or is gone. Its newest snapshot is then owed.
  void detach(bool crashed);
  void begin(const protocol::Begin& request, const Reply& reply);
  void upload(const protocol::Upload& request, const Reply& reply);
  void close(const protocol::Close& request, const Reply& reply);
  void record_damage(const protocol::Damaged& request, const Reply& reply);
  // Owes the floor and all above it, and returns the newest one's sequence number, or 0.
  std::uint64_t persist_newest(Cause cause);
  void announce_ring(const std::string& error = {});

  // Does whatever the clock and the ring now call for, except starting a write.
  void advance(bool exiting);
  // `others` changes while other runs' writes advance; it counts as progress while this one waits its turn.
  void publish_progress(std::uint64_t others);
  [[nodiscard]] Value status() const;

  [[nodiscard]] bool is_owned() const { return owner_ != nullptr; }
  [[nodiscard]] bool is_owned_by(const Peer& peer) const { return owner_.get() == &peer; }
  [[nodiscard]] bool is_recovering() const { return recovering_; }
  [[nodiscard]] const protocol::Open& request() const {
    return kept_.note.request;
  }  // the last that succeeded
  [[nodiscard]] bool is_open() const { return control_.has_value(); }
  // Whether background work is under way, or the lease still has to be given up.
  [[nodiscard]] bool is_working() const;
  // Whether all that the ring holds could be dropped without loss.
  [[nodiscard]] bool is_idle() const { return !is_owned() && !persister.owes(); }
  [[nodiscard]] double idle_since_s() const { return detached_at_s_; }
  [[nodiscard]] const DirectoryId& directory() const { return directory_; }
  [[nodiscard]] const std::string& label() const { return persister.target.label; }

  Ring ring;
  Persister persister;
  Mirror mirror;

 private:
  struct Claim;
  void on_claimed(Opening& opening, const Claim& claim, const Reply& reply);
  void aim(const Opening& opening, std::uint32_t deleter, std::uint32_t first_attempt);
  void resume_mirror();
  void keep_ring();
  void push(Work work, Completion completion);
  void renew_lease();
  void listen_for_calls();
  [[nodiscard]] bool is_past(const CheckpointId& id) const;
  void persist_on_time(const SlotView& newest);
  void check_timer();
  [[nodiscard]] std::optional<double> interval_s() const;
  [[nodiscard]] Value next_persist() const;
  void tell(protocol::Body event);

  const Services& services_;
  DirectoryId directory_;
  std::string id_;
  std::shared_ptr<Peer> owner_;
  ProcessId trainer_;
  protocol::AttemptKey attempt_;
  std::uint32_t world_size_ = 1;
  std::optional<SharedMemory> control_;
  std::shared_ptr<RunLease> tenure_;  // used on the strand only
  Attempt::State lease_state_ = Attempt::State::closed;
  std::set<std::uint32_t> lease_debts_;  // the joint attempts that were owed at the last renewal
  bool lease_is_stale_ = false;
  std::uint64_t progress_ = 0;
  bool crashed_ = false;
  double renewed_at_s_ = 0;
  double attached_at_s_ = 0;
  double detached_at_s_ = 0;
  double timer_start_s_ = 0;
  std::uint64_t timer_sequence_ = 0;
  std::optional<CheckpointId> durable_at_last_timer_;
  Exposure exposure_;
  KeptRing kept_;  // without its slots
  bool recovering_ = false;
  std::weak_ptr<Peer> absent_;  // owns a recovered run until its trainer connects or dies
  RequestListener calls_;
  Scrubber scrubber_;
  std::uint64_t scrub_faults_ = 0;
  Strand strand_;
};

}  // namespace ckptd
