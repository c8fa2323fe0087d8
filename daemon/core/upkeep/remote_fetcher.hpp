#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "common/os/mutex.hpp"
#include "daemon/core/base/run_target.hpp"
#include "daemon/core/base/strand.hpp"
#include "remote/rclone.hpp"

namespace ckptd {

// Fetches checkpoints from a run's remote for a trainer that restores. The trainer repeats its request until
// the fetch is over, and the request's token tells a repeat from a new one.
class RemoteFetcher {
 public:
  // `resume_mending` is called when the last fetch has ended, if mending gave way to one.
  RemoteFetcher(const Services& services, const RunTarget& target, std::function<void()> resume_mending)
      : services_(services), target_(target), resume_mending_(std::move(resume_mending)), strand_(services) {}

  // Cancels any other fetch. Does nothing for a repeat.
  void start(const protocol::Fetch& request);
  // `advance` answers with the fetch's result, or with a Retry if there is none within a second.
  void await(const Reply& reply);
  void advance();
  void cancel();

  // Returns a test that the uploader's thread may call: whether a fetch is under way. Mending damaged packs
  // takes the same lock as a fetch, and gives way to it.
  [[nodiscard]] std::function<bool()> mending_must_yield() const;

  [[nodiscard]] bool is_working() const { return strand_.is_working(); }
  [[nodiscard]] std::uint64_t progress() const { return job_ ? job_->monitor.progress.load() : 0; }
  [[nodiscard]] std::uint64_t beats() const { return job_ ? job_->monitor.beats.load() : 0; }

 private:
  struct Job {
    std::uint64_t token = 0;
    remote::Monitor monitor;
    std::optional<protocol::Body> answer;
  };
  struct Contention {
    Mutex mutex;
    int fetches CKPTD_GUARDED_BY(mutex) = 0;
    bool mending_has_yielded CKPTD_GUARDED_BY(mutex) = false;
  };

  void count_fetch(int change);

  const Services& services_;
  const RunTarget& target_;
  std::function<void()> resume_mending_;
  std::shared_ptr<Contention> contention_ = std::make_shared<Contention>();
  std::shared_ptr<Job> job_;
  std::optional<Reply> reply_;
  double asked_at_s_ = 0;
  Strand strand_;
};

}  // namespace ckptd
