#pragma once

#include <string>
#include <vector>

#include "libclient/capture/recorder.hpp"
#include "libclient/capture/trouble_log.hpp"
#include "libclient/ranks/group.hpp"
#include "libclient/session/warn.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

// Tells the trainer, the journal and run.json of the alarms and the troubles that the ranks have agreed on.
class AlarmReporter {
 public:
  // All ranks make it together.
  AlarmReporter(Disk& disk, Session& session, const Group& group, Recorder& recorder, Warn warn);

  // The job's news, of an attempt that went on from `parent`.
  void add(const AlarmNews& news, std::uint32_t attempt, const std::optional<CheckpointId>& parent);
  // Whether `report` will name an alarm that threatens the weights.
  [[nodiscard]] bool has_news() const { return unreported_.alarms.any(); }
  [[nodiscard]] bool has_threat() const { return unreported_.has_threat(); }
  // Warns of what broke, and returns the names of the alarms since the last call. `figures` gives this rank's
  // own.
  std::vector<std::string> report(const std::function<std::string()>& figures,
                                  const std::optional<CheckpointId>& parent);

  [[nodiscard]] const TroubleLog& log() const { return log_; }
  // Warns, and returns once run.json says so.
  void on_rolled_back(const CheckpointId& target, std::uint32_t next_attempt);
  // Sends the troubles again if they have changed in this handle's life, since a message may have been lost.
  void send_again();

 private:
  Session& session_;
  const Group& group_;
  Recorder& recorder_;
  const Warn warn_;
  TroubleLog log_;
  bool has_changed_ = false;
  AlarmNews unreported_;
  std::string finding_;  // of the last trouble, if an alarm was raised for it
};

}  // namespace ckptd
