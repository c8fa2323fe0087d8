#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/base/run_target.hpp"
#include "daemon/core/base/strand.hpp"
#include "daemon/core/upkeep/pruner.hpp"
#include "daemon/core/upkeep/remote_fetcher.hpp"
#include "daemon/core/upkeep/upload_backlog.hpp"
#include "remote/upload.hpp"

namespace ckptd {

// Keeps a run's remote up to date, one step of remote::Uploader at a time, and retries after failures. It is
// off unless the run has a remote and this rank maintains the directory.
class Mirror {
 public:
  Mirror(const Services& services, const RunTarget& target, Pruner& pruner);

  // Whether a run with these settings is mirrored from this rank's daemon.
  static bool applies_to(const Config& config, const Duties& duties, const std::string& remote_id);

  // To be called each time that the target is set.
  void follow_target();
  // From now on this attempt claims the remote, and applies its retention there.
  void claim_for(const protocol::AttemptKey& attempt);
  // Says that the directory has changed.
  void wake();
  void advance();

  // Calls back once the remote has all that it should, or when it keeps failing.
  void when_uploaded(OnSettled on_settled);
  void fetch(const protocol::Fetch& request, const Reply& reply);
  void cancel_fetch() { fetcher_.cancel(); }

  // For a daemon that is to exit: uploads what is committed by now, and nothing later. `newest_durable` gives
  // the newest checkpoint that this rank has heard of.
  void finish(std::function<CheckpointId()> newest_durable);
  // Cancels all work with the remote, for good.
  void abandon();

  [[nodiscard]] bool is_on() const { return !url_.empty(); }
  // Whether the remote may lack something that this daemon is to upload.
  [[nodiscard]] bool owes() const { return step_ != Step::none || last_finder_.is_working(); }
  // Whether neither `finish` nor `abandon` has been called.
  [[nodiscard]] bool is_serving() const { return stage_ == Stage::serving; }
  // Whether the daemon's exit waits for its last uploads.
  [[nodiscard]] bool is_finishing() const { return knows_last() && owes(); }
  [[nodiscard]] bool is_working() const;
  [[nodiscard]] std::uint64_t progress() const { return monitor_->progress + fetcher_.progress(); }
  // Counts up while the trainer waits for work that has a deadline of its own.
  [[nodiscard]] std::uint64_t heartbeat() const;
  [[nodiscard]] std::optional<CheckpointId> newest_there() const {
    return backlog_->summary().backlog.newest_there;
  }
  [[nodiscard]] Value status() const;

 private:
  // How far the daemon is on its way to exit. It may skip stages, and never goes back.
  enum class Stage : std::uint8_t {
    serving,
    finding_last,  // it looks on disk for the last checkpoint to upload
    finishing,     // it uploads up to that one
    handing_over,  // as `finishing`, but there is work that it leaves to the next daemon
  };
  // The uploader's next or current step.
  enum class Step : std::uint8_t {
    none,
    due,
    running,
    running_and_due,  // the directory changed after the step began, so another follows
  };

  void enter(Stage stage);
  void set_due(bool due);
  [[nodiscard]] bool is_due() const { return step_ == Step::due || step_ == Step::running_and_due; }
  [[nodiscard]] bool is_running() const { return step_ == Step::running || step_ == Step::running_and_due; }
  [[nodiscard]] bool knows_last() const { return stage_ >= Stage::finishing; }
  void retry_at_once();

  void start_step();
  void on_step_done(const remote::Uploader::Step& step, double took_s);
  void on_step_failed(const std::exception_ptr& error);
  void answer_waiters();

  const Services& services_;
  const RunTarget& target_;
  Pruner& pruner_;

  // These are replaced together when the run gets another remote.
  std::string url_;  // empty: off
  std::string remote_id_;
  std::shared_ptr<UploadBacklog> backlog_ = std::make_shared<UploadBacklog>();
  std::shared_ptr<remote::Uploader> uploader_;  // used by the running step only
  std::shared_ptr<remote::Monitor> monitor_ = std::make_shared<remote::Monitor>();

  Stage stage_ = Stage::serving;
  Step step_ = Step::none;
  std::optional<remote::Claim> claim_;
  CheckpointId last_;  // valid from Stage::finishing on

  std::optional<protocol::Failure> failure_;
  int failures_in_a_row_ = 0;
  int tries_left_ = 0;  // before those who wait are told of the failure
  double retry_at_s_ = 0;
  std::uint64_t uploads_ = 0;
  std::uint64_t failures_ = 0;
  std::vector<OnSettled> waiters_;

  RemoteFetcher fetcher_;
  Strand last_finder_;
};

}  // namespace ckptd
