#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "common/ipc/protocol.hpp"
#include "common/state/description.hpp"
#include "daemon/core/base/run_target.hpp"
#include "store/format/attempt.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {

// One trainer's lease on a run's directory, through all the attempts that it begins, and its changes to
// run.json. Every method blocks on the disk.
class RunLease {
 public:
  using Clock = std::function<double()>;

  RunLease(std::shared_ptr<Disk> disk, protocol::Open request, Retention retention, Duties duties)
      : disk_(std::move(disk)),
        request_(std::move(request)),
        retention_(std::move(retention)),
        duties_(duties) {}

  // Ends the last trainer's lease. One that other ranks watch is kept as `draining` instead, until `renew` is
  // told that they no longer wait for this rank.
  void succeed(RunLease& previous, Attempt::State ending, double now);
  // Takes the run, or returns why the trainer should try again. Throws when a live job holds it. Once the run
  // is found free, `newest_elsewhere` gives the remote's newest attempt, which a new one must follow too.
  std::optional<protocol::Retry> claim(const Clock& wall_s,
                                       const std::function<std::uint32_t()>& newest_elsewhere = {});
  // Records what the trainer is about to do; until then, opening a run has changed nothing in run.json.
  void begin(const protocol::Begin& request, double now);
  // Throws when another job has taken the run. A last state that it fails to write is tried again by the next
  // call, though the lock is released at once.
  void renew(Attempt::State state, const std::set<std::uint32_t>& awaited_attempts, std::uint64_t progress,
             double now);
  void finish(const CheckpointId& last);
  void record(const Troubles& troubles);

  [[nodiscard]] protocol::AttemptKey attempt() const;
  [[nodiscard]] std::vector<std::string> changed_settings() const;

 private:
  [[nodiscard]] Attempt new_attempt(const protocol::AttemptKey& key,
                                    const std::optional<CheckpointId>& parent, double now) const;
  std::optional<protocol::Retry> check_free(std::uint32_t newest, double now);
  std::optional<protocol::Retry> lead(const protocol::AttemptKey& key, std::uint32_t newest, double now);
  bool start_attempt(const protocol::AttemptKey& key, const std::optional<CheckpointId>& parent, double now);
  void renew_earlier(double now);
  void retire(std::optional<Lease> lease, Attempt::State ending, double now);
  void update_run_file(const std::function<void(RunFile&)>& change);

  std::shared_ptr<Disk> disk_;
  protocol::Open request_;
  Retention retention_;
  Duties duties_;
  std::string uuid_;  // of the run, as it was when it was claimed
  std::optional<Lease> lease_;
  std::optional<Attempt> unrecorded_;       // has ended, which its file does not say yet
  std::map<std::uint32_t, Lease> earlier_;  // by attempt: those that are still draining
};

[[noreturn]] void refuse_held_run(const std::string& path, const ProcessId& holder);

}  // namespace ckptd
