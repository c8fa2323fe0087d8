#pragma once

#include <mutex>

#include "daemon/core/commit/persister.hpp"
#include "remote/upload.hpp"

namespace ckptd {

// Keeps a run's remote up to date from rank 0's daemon, and fetches from it for the trainer. No write waits
// for it: all that the two share is what local retention spares.
class Mirror {
 public:
  Mirror(const Services& services, Persister& persister)
      : services_(services), persister_(persister), fetches_(services) {}

  // Follows each change of the persister's target.
  void aim(std::shared_ptr<const Fd> directory, const std::string& run_id);
  // From now on this attempt claims the remote, and applies its retention there.
  void begin(const protocol::AttemptKey& attempt);
  // The directory has changed.
  void wake();
  void advance();

  // Calls back once the remote has all that it should, or when it keeps failing.
  void when_uploaded(Persister::Outcome outcome);
  void fetch(const protocol::Fetch& request, const Reply& reply);
  void cancel_fetch();

  // The daemon is to exit, and its ranks have written what they owed. What is committed by now is still
  // uploaded.
  void leave();
  void abandon();

  [[nodiscard]] bool is_on() const { return !url_.empty(); }
  [[nodiscard]] bool owes() const { return due_ || uploading_ || finding_last_; }
  [[nodiscard]] bool has_left() const { return last_.has_value() || finding_last_; }
  [[nodiscard]] bool is_leaving() const { return last_.has_value() && owes(); }
  [[nodiscard]] bool is_working() const { return uploading_ || finding_last_ || fetches_.size() > 0; }
  [[nodiscard]] std::uint64_t progress() const;
  // Counts up while the trainer waits for work that has a deadline of its own.
  [[nodiscard]] std::uint64_t heartbeat() const;
  [[nodiscard]] Value status() const;

 private:
  // Between the core, the uploader's thread and the persister's.
  struct Shared {
    std::mutex mutex;
    remote::Backlog backlog;
    std::optional<CheckpointId> under_way;
    std::set<CheckpointId> corrupt;
    bool spared = false;
    std::uint64_t lost = 0;
    int fetches = 0;
    bool mend_put_off = false;  // for one of them
  };
  struct Fetch {
    std::uint64_t token = 0;
    remote::Monitor monitor;
    std::optional<protocol::Body> answer;
  };

  static void spare(Shared& shared, const Persister::Target& target, const History& history,
                    std::vector<CheckpointId>& removals);
  void start_step();
  void on_step(const remote::Uploader::Step& step, double took_s);
  void on_failure(const std::exception_ptr& error);
  void answer_waiters();
  void start_fetch(const protocol::Fetch& request);
  void answer_fetch();

  const Services& services_;
  Persister& persister_;
  std::shared_ptr<const Fd> directory_;
  std::string url_;
  std::string run_id_;
  std::optional<remote::Claim> attempt_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::shared_ptr<remote::Uploader> uploader_;
  std::shared_ptr<remote::Monitor> monitor_ = std::make_shared<remote::Monitor>();

  bool due_ = false;
  bool uploading_ = false;
  bool finding_last_ = false;
  std::optional<CheckpointId> last_;  // once it is leaving
  bool left_some_ = false;            // for the next daemon
  std::optional<protocol::Failure> failure_;
  int failures_in_a_row_ = 0;
  int tries_left_ = 0;  // for those who wait
  double retry_at_s_ = 0;
  std::uint64_t uploads_ = 0;
  std::uint64_t failures_ = 0;
  std::vector<Persister::Outcome> waiters_;

  std::shared_ptr<Fetch> fetch_;
  std::optional<Reply> fetch_reply_;
  double fetch_asked_at_s_ = 0;
  Strand fetches_;
};

// Tells trainers that wait for their run to open that its remote is still being read.
class Greeter {
 public:
  // It is forgotten with its last owner.
  std::shared_ptr<remote::Monitor> watch(std::shared_ptr<Peer> peer);
  void advance(double now_s, bool cancel);

 private:
  struct Guest {
    std::shared_ptr<Peer> peer;
    std::weak_ptr<remote::Monitor> monitor;
    std::uint64_t beats = 0;
  };
  std::vector<Guest> guests_;
  double greeted_at_s_ = 0;
};

}  // namespace ckptd
