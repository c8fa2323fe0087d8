#include "daemon/core/run/persist_timer.hpp"

#include <algorithm>
#include <utility>

#include "daemon/core/base/interval.hpp"

namespace ckptd {
namespace {

constexpr double kAssumedBytesPerSecond = 500e6;  // until a write has been measured

}  // namespace

void PersistTimer::restart(const Exposure& exposure) {
  exposure_ = exposure;
  started_at_s_ = services_.now_s();
  started_by_sequence_ = 0;
}

std::optional<double> PersistTimer::interval_s() const {
  if (!target_.duties.runs_timer) return std::nullopt;
  Observations seen{1e-6 * static_cast<double>(trainer_.control().stall_us), persister_.write_s(), exposure_};
  if (seen.write_s == 0)
    seen.write_s =
        static_cast<double>(ring_.demand().slot_bytes + ring_.demand().held_bytes) / kAssumedBytesPerSecond;
  seen.exposure.seconds += services_.now_s() - trainer_.opened_at_s();
  return persist_interval_s(target_.config.interval, seen);
}

void PersistTimer::advance() {
  const auto interval = interval_s();
  if (!interval) return;
  const double now_s = services_.now_s();
  const auto snapshots = ring_.snapshots();
  // Any snapshot that goes to disk restarts the timer, from about when it was captured.
  for (const auto& [slot, state] : snapshots) {
    if (!(state.owed || state.durable) || state.sequence <= started_by_sequence_) continue;
    started_by_sequence_ = state.sequence;
    const auto header = slot->header(state.sequence);
    const double age_s = header ? services_.wall_s() - header->time : 0;
    started_at_s_ = std::max(started_at_s_, now_s - (age_s > 0 ? std::min(age_s, *interval / 2) : 0));
  }
  const bool due = now_s - started_at_s_ >= *interval && !persister_.owes();
  const bool fresh = !snapshots.empty() && snapshots.back().state.sequence > started_by_sequence_;
  if (due && fresh) fire(snapshots.back());
  trainer_.control().wants_snapshot = due && !fresh ? 1 : 0;
}

// Usually only the newest snapshot is owed, since owing the floor too would leave the trainer no free slot
// during the write. But another rank may have skipped the newest. So if nothing has become durable since the
// last time, the floor is owed as well.
void PersistTimer::fire(const SlotView& newest) {
  const CheckpointId durable = persister_.durable_id();
  const bool failed_before = std::exchange(durable_when_fired_, durable) == durable;
  if (failed_before || !newest.slot->owe(newest.state.sequence, Cause::timed))
    persister_.owe_newest(Cause::timed);
}

}  // namespace ckptd
