#pragma once

#include <map>
#include <optional>

#include "common/policy/troubles.hpp"
#include "libclient/capture/alarm_news.hpp"

namespace ckptd {

// The states that the present one descends from.
class Lineage {
 public:
  // That state, and those before it in its attempt.
  void add(const CheckpointId& id) { newest_.try_emplace(id.attempt, id); }
  [[nodiscard]] bool holds(const CheckpointId& id) const {
    const auto found = newest_.find(id.attempt);
    return found != newest_.end() && id <= found->second;
  }

 private:
  std::map<std::uint32_t, CheckpointId> newest_;
};

// The job's troubles, and where a rollback from the last one may lead. All ranks give it the same news, so it
// is alike on all. It does no I/O.
class TroubleLog {
 public:
  explicit TroubleLog(Troubles earlier) : troubles_(std::move(earlier)) {}

  [[nodiscard]] const Troubles& troubles() const { return troubles_; }
  // Takes the news of an attempt that went on from `parent`. Returns whether the list has changed.
  bool add(const AlarmNews& news, std::uint32_t attempt, const std::optional<CheckpointId>& parent);

  // The trouble that training at `here` has come through, or has just been rolled back from.
  [[nodiscard]] std::optional<Trouble> last_before(const CheckpointId& here, const Lineage& lineage) const;
  // The highest step to which a rollback from that one may go. Where an earlier rollback got no further than
  // this trouble, it is below the step that was tried then.
  [[nodiscard]] std::int64_t highest_target(const Trouble& trouble, const Lineage& lineage) const;
  // How many rollbacks in a row have led up to that one without a calm stretch or a newer state to show for
  // it.
  [[nodiscard]] std::size_t fruitless_rollbacks(const Trouble& trouble) const;
  // From the last trouble. All that follows `target` is abandoned, up to `next_attempt`.
  void on_rolled_back(const CheckpointId& target, std::uint32_t next_attempt);

 private:
  Troubles troubles_;
  bool is_open_ = false;  // the last one has yet to pass
  std::int64_t last_troubled_step_ = -1;
};

}  // namespace ckptd
