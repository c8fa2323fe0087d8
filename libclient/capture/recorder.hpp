#pragma once

#include <map>
#include <memory>
#include <thread>

#include "ckptd/checkpointer.hpp"
#include "libclient/session/session.hpp"

namespace ckptd {

// Keeps the log from which the daemon writes each attempt's journal, and the totals of this handle for
// `stats`. Threads may share it.
class Recorder {
 public:
  // Counts its life as a stall, if it lives on the thread that trains.
  class Stall {
   public:
    Stall(Recorder& recorder, double began_at_s) : recorder_(recorder), began_at_s_(began_at_s) {}
    Stall(const Stall&) = delete;
    Stall& operator=(const Stall&) = delete;
    ~Stall();

   private:
    Recorder& recorder_;
    double began_at_s_;
  };

  explicit Recorder(Session& session);

  // It may be where the next attempt begins.
  void on_restored(const CheckpointId& id, Source source, double began_at);
  // The trainer is at this step, of an attempt that goes on from `parent` and that may not have begun yet.
  void on_step(std::int64_t step, std::uint32_t attempt, const std::optional<CheckpointId>& parent);
  // The daemon has begun that attempt, and is done with the log of the one before.
  void on_attempt_begun();
  void on_metrics(std::int64_t step, const Metrics& metrics);
  void on_save(bool was_skipped);
  void on_alarm(std::int64_t step, Cause alarm, std::string_view text);
  void on_rolled_back(std::int64_t to_step, std::string_view text);
  // Gives a new daemon the log, as each of the others does.
  void refresh();

  [[nodiscard]] std::optional<std::int64_t> last_step() const;
  std::map<std::string, double> stats();

 private:
  struct Counts {
    std::uint64_t saves = 0, skips = 0, alarms = 0, rollbacks = 0;
    double stall_s = 0, last_stall_s = 0;
    std::uint64_t checkpoints = 0, raw_bytes = 0, written_bytes = 0;  // under earlier daemons
  };

  template <class Change>
  void change_log(Change change) CKPTD_REQUIRES(mutex_);
  void follow_page() CKPTD_REQUIRES(mutex_);
  [[nodiscard]] const StepTotals& totals() const CKPTD_REQUIRES(mutex_);
  [[nodiscard]] std::int64_t steps_at_risk() const CKPTD_REQUIRES(mutex_);

  Session& session_;
  const double opened_at_;
  mutable Mutex mutex_;
  std::shared_ptr<ControlPage> page_ CKPTD_GUARDED_BY(mutex_);
  // From going back until the first save, which begins its attempt.
  std::unique_ptr<StepLog> next_log_ CKPTD_GUARDED_BY(mutex_);
  StepTotals restore_ CKPTD_GUARDED_BY(mutex_);  // has only what describes the last restore
  std::int64_t last_loss_step_ CKPTD_GUARDED_BY(mutex_) = -1;
  std::optional<std::int64_t> step_ CKPTD_GUARDED_BY(mutex_);
  std::thread::id trainer_ CKPTD_GUARDED_BY(mutex_);
  Counts counts_ CKPTD_GUARDED_BY(mutex_);
};

}  // namespace ckptd
