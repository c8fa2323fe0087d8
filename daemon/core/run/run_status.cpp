#include "daemon/core/run/run_status.hpp"

#include <algorithm>
#include <string>
#include <vector>

namespace ckptd {
namespace {

// Why and when the next snapshot goes to disk.
Value next_persist(const RunParts& run) {
  for (const SlotView& view : run.ring.snapshots()) {
    if (view.state.owed)
      return Dict{{"why", detail_of(view.state.cause)}, {"in_seconds", 0.0}, {"at_step", {}}};
  }
  if (!run.trainer.is_open()) return {};
  const Config& config = run.target.config;
  const auto step = config.client.schedule.next_after(run.trainer.control().newest_step_seen);
  const auto interval = run.timer.interval_s();
  if (!step && !interval) return {};
  std::vector<std::string> why;
  Value in_seconds;
  if (step) why.emplace_back("the schedule");
  if (interval) {
    const bool automatic = config.interval.mode == IntervalConfig::Mode::automatic;
    why.push_back(cat(automatic ? "the automatic" : "the fixed", " interval of ", format_seconds(*interval)));
    in_seconds = std::max(0.0, run.timer.started_at_s() + *interval - run.services.now_s());
  }
  return Dict{
      {"why", join(why, " or ")}, {"in_seconds", in_seconds}, {"at_step", step ? Value(*step) : Value()}};
}

// The training that would be lost with this node's memory.
struct AtRisk {
  std::int64_t steps = 0;
  double seconds = 0;
};

AtRisk at_risk(const RunParts& run, const SnapshotHeader& captured) {
  const auto& durable = run.persister.durable();
  // After going back to an earlier step, the newest checkpoint may be ahead.
  const bool counts_from_durable = durable && durable->id.step >= 0 && durable->id.step <= captured.id.step;
  const double opened_at = run.services.wall_s() - (run.services.now_s() - run.trainer.opened_at_s());
  return {captured.id.step - (counts_from_durable ? durable->id.step : 0),
          std::max(0.0, captured.time - std::max(opened_at, durable ? durable->time : 0))};
}

// The newest step that a restore would find if this node were lost with its disk.
Value step_beyond_node(const RunParts& run) {
  const protocol::Placement& place = run.target.place;
  std::optional<CheckpointId> newest = std::max(run.trainer.safe_step(), run.mirror.newest_there());
  const bool is_disk_elsewhere = !place.own_disks && (place.nodes > 1 || run.target.disk->may_be_shared());
  if (const auto& durable = run.persister.durable(); durable && is_disk_elsewhere)
    newest = std::max(newest, std::optional(durable->id));
  return newest ? Value(newest->step) : Value();
}

// How its snapshots are kept, once it has asked for memory.
Value ring_mode(const protocol::Grant& grant) {
  if (grant.slots == 0) return {};
  return grant.streams ? "streaming" : grant.slots == 1 ? "one slot" : "ring";
}

}  // namespace

Value run_status(const RunParts& run) {
  const TrainerLink& trainer = run.trainer;
  const auto newest = run.ring.newest();
  const auto captured = newest ? newest->slot->header(newest->state.sequence) : std::nullopt;
  const AtRisk risk = captured && !newest->state.durable ? at_risk(run, *captured) : AtRisk{};
  const auto& durable = run.persister.durable();
  const auto& failure = run.persister.failure();
  const Persister::Totals& totals = run.persister.totals();
  const protocol::Grant& grant = run.ring.grant();
  const auto counter = [&trainer](auto member) {
    return trainer.is_open() ? Value(std::min<std::uint64_t>(trainer.control().*member, INT64_MAX)) : Value();
  };
  return Dict{
      {"id", run.target.id},
      {"path", run.target.disk->root()},
      {"state", trainer.is_present()    ? "running"
                : trainer.has_crashed() ? "crashed"
                                        : "closed"},
      {"trainer_pid", trainer.is_present() ? Value(trainer.process().pid) : Value()},
      {"attempt", trainer.attempt().number},
      {"rank", run.target.rank_in_job()},
      {"world_size", std::max(run.target.world_size, run.target.place.job_size)},
      {"captured_step", captured ? Value(captured->id.step) : Value()},
      {"durable_step", durable ? Value(durable->id.step) : Value()},
      {"survives_node_step", step_beyond_node(run)},
      {"peer_sent_bytes", counter(&ControlPage::peer_sent_bytes)},
      {"steps_at_risk", risk.steps},
      {"seconds_at_risk", risk.seconds},
      {"next_persist", next_persist(run)},
      {"writing", run.persister.is_busy()},
      {"error", failure ? Value(failure->message) : Value()},
      {"captures", counter(&ControlPage::captures)},
      {"skips", counter(&ControlPage::skips)},
      {"copied_bytes", counter(&ControlPage::copied_bytes)},
      {"stall_seconds",
       trainer.is_open() ? Value(1e-6 * static_cast<double>(trainer.control().stall_us)) : Value()},
      {"durable_time", durable ? Value(durable->time) : Value()},
      {"writes", totals.writes},
      {"write_failures", totals.failures},
      {"raw_bytes", totals.raw_bytes},
      {"written_bytes", totals.written_bytes},
      {"write_seconds", totals.write_s},
      {"write_rate", totals.last_bytes_per_s},
      {"scrub_faults", run.scrubber.faults()},
      {"remote", run.mirror.status()},
      {"slots", run.ring.size()},
      {"ring_mode", ring_mode(grant)},
      {"crash_cost", grant.slots > 0 ? Value(grant.crash_cost()) : Value()},
      {"ring_shortage", grant.slots > 0 && !grant.shortage.empty() ? Value(grant.shortage) : Value()},
      {"ring_bytes", run.ring.resident_bytes()},
      {"io", run.target.disk->describe_io()},
  };
}

}  // namespace ckptd
