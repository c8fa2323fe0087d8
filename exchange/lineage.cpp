#include "exchange/lineage.hpp"

#include <algorithm>

#include "common/os/fail.hpp"
#include "store/format/attempt.hpp"
#include "store/format/shares.hpp"

namespace ckptd::exchange {
namespace {

// Says, for checkpoints from the newest to the oldest, whether the state at `last` descends from each.
class Ancestry {
 public:
  Ancestry(Disk& disk, const CheckpointId& last) : disk_(disk), bound_(last) {}

  bool includes(const CheckpointId& id) {
    while (!first_attempt_ && id.attempt < bound_.attempt) leave_attempt(id);
    if (first_attempt_ || bound_ < id || (lowest_step_ && id.step >= *lowest_step_)) return false;
    lowest_step_ = id.step;
    return true;
  }

  // Set once an attempt was reached that resumed nothing.
  [[nodiscard]] std::optional<std::uint32_t> first_attempt() const { return first_attempt_; }

 private:
  void leave_attempt(const CheckpointId& next) {
    const auto attempt = Attempt::read(disk_, bound_.attempt);
    if (!attempt) {
      bound_ = next;  // a copy of a run has no attempts, so there the order of the steps must tell
    } else if (attempt->parent && attempt->parent->attempt < bound_.attempt) {
      bound_ = *attempt->parent;
    } else {
      first_attempt_ = bound_.attempt;
    }
  }

  Disk& disk_;
  CheckpointId bound_;
  std::optional<std::int64_t> lowest_step_;
  std::optional<std::uint32_t> first_attempt_;
};

}  // namespace

Lineage lineage_of(Disk& disk, const CheckpointId& last, std::size_t count) {
  const History history = read_history_of_node(disk);
  Lineage out;
  Ancestry ancestry(disk, last);
  std::size_t temporary = 0;
  std::size_t abandoned = 0;
  std::vector<std::string> unhealthy;
  std::vector<std::string> spoiled;
  std::vector<CheckpointId> ids = list_checkpoints_of_node(disk);
  std::ranges::reverse(ids);
  for (const CheckpointId& id : ids) {
    const auto entry = history.entries.find(id);
    if (out.records.size() == count) break;
    if (last < id || (entry == history.entries.end() && !history.damaged.contains(id))) continue;
    if (!ancestry.includes(id)) {
      ++abandoned;
    } else if (entry == history.entries.end()) {
      fail(ErrorCode::corrupt, "cannot average: ", history.damaged.at(id), ". Remove ", id.name(),
           " with `ckpt rm`, or choose an earlier --step");
    } else if (entry->second.temporary()) {
      ++temporary;
    } else if (!entry->second.record.healthy) {
      unhealthy.insert(unhealthy.begin(), cat(id.step));
    } else if (entry->second.standing >= Standing::blamed) {
      spoiled.insert(spoiled.begin(), cat(id.step));
    } else {
      out.records.push_back(entry->second.record);
    }
  }
  std::ranges::reverse(out.records);

  std::vector<std::string> passed;
  if (temporary > 0) passed.push_back(cat(temporary, " temporary"));
  if (!unhealthy.empty())
    passed.push_back(cat(unhealthy.size(), " unhealthy (step ", join(unhealthy, ", "), ')'));
  if (!spoiled.empty())
    passed.push_back(
        cat(spoiled.size(), " blamed for an alarm or rolled back (step ", join(spoiled, ", "), ')'));
  if (abandoned > 0) {
    const auto first = ancestry.first_attempt();
    passed.push_back(cat(abandoned, " that step ", last.step, " does not descend from",
                         first ? cat(" (attempt ", *first, " resumed nothing)") : ""));
  }
  if (out.records.size() < count) {
    fail(ErrorCode::not_found, "cannot average ", count, " checkpoints: up to step ", last.step,
         " the run has ", out.records.size(), passed.empty() ? "" : ", besides " + join(passed, ", "),
         ". Lower --average, or have retention keep more");
  }
  if (!passed.empty()) out.notes.push_back("checkpoints that are not in the mean: " + join(passed, ", "));
  return out;
}

}  // namespace ckptd::exchange
