#include "libclient/api/closing.hpp"

#include "common/os/scope.hpp"
#include "libclient/cuda/release.hpp"
#include "libclient/ranks/missing_rank.hpp"
#include "store/format/attempt.hpp"

namespace ckptd {
namespace {

struct LastSave {
  bool is_agreed;      // all ranks have captured it, or there are no others
  bool leaves_others;  // they cannot be counted on to close too
};

LastSave end_last_save(const ClosingRun& run, Closing how) {
  Saver& saver = run.saver;
  const bool among_ranks = run.group.size() > 1;
  const bool alone = how != Closing::together;
  try {
    const bool is_untold = alone && saver.complete_pending_alone(how == Closing::alone);
    if (!alone || saver.synchronizes_soon()) saver.synchronize();
    return {!among_ranks || (!is_untold && !saver.agreement()->proposed_step()), among_ranks && alone};
  } catch (const Error& error) {
    run.warn(cat("closing without the other ranks: ", error.what()));
    return {!among_ranks, among_ranks};
  }
}

// Returns the sequence number up to which to wait.
std::uint64_t owe_last_snapshots(const ClosingRun& run, bool is_agreed) {
  const Timeline& timeline = run.saver.timeline();
  if (is_agreed) {
    if (timeline.newest()) run.session.owe(timeline.newest()->sequence, Cause::closing);
    return timeline.last_sequence();
  }
  // The other ranks may never have captured the newest, so only the floor is waited for. Their daemons write
  // what this one asks of them.
  for (const auto& ticket : {timeline.newest_whole(), timeline.newest()}) {
    if (ticket) run.session.owe(ticket->sequence, Cause::trainer_died);
  }
  return timeline.newest_whole() ? timeline.newest_whole()->sequence : 0;
}

// A rank that leaves the others may be what a restart waits for, so it does not wait for a node that is
// silent.
void wait_for_writes(const ClosingRun& run, std::uint64_t sequence, bool leaves_others) {
  run.session.request(protocol::Flush{sequence, true, leaves_others}, "the last writes");
  run.session.raise_write_failure();
  const auto& floor = run.saver.timeline().newest_whole();
  const auto held = leaves_others && floor ? run.session.find_snapshot(floor->sequence) : std::nullopt;
  if (!held || !held->state.owed) return;
  const std::string missing = explain_missing_rank(run.disk, run.session, run.group.rank(), kSilence_s);
  fail(ErrorCode::io, "step ", floor->id.step,
       " is not durable yet, since other ranks have not delivered their parts. ",
       "The daemon keeps it and goes on waiting", missing.empty() ? "" : ". ", missing);
}

// Where nodes have disks of their own, this one's commit is not yet a checkpoint.
void wait_for_nodes(const ClosingRun& run, Closing how, bool leaves_others) {
  const auto& newest = run.saver.timeline().newest();
  if (!run.peers.own_disks() || (leaves_others && (how == Closing::abandon || !newest))) return;
  if (leaves_others) {
    if (const auto failure = failure_in([&] { run.peers.wait_until_durable(*newest, {}, kSilence_s); }))
      run.warn(cat("step ", newest->id.step, " may not be on all nodes' disks: ", failure->message));
    return;
  }
  if (newest && !newest->dropped && !run.peers.wait_until_durable(*newest, {}))
    fail(ErrorCode::not_found, "step ", newest->id.step,
         " is not durable, since not all nodes have written their parts");
  run.peers.flush({});
  run.session.request(protocol::Flush{0, true}, "retention to end");
}

void wait_for_upload(const ClosingRun& run, const std::optional<CheckpointId>& finished_at) {
  try {
    if (run.peers.own_disks()) run.peers.wait_for_uploads();
    if (run.group.rank() == 0) run.session.request(protocol::Upload{finished_at}, "the upload to the remote");
  } catch (const Error& error) {
    fail(error.code(), "the run is closed and durable in ", in_quotes(run.disk.root()),
         ", but its upload failed: ", error.what());
  }
}

}  // namespace

void close_run(const ClosingRun& run, Closing how, const std::optional<CheckpointId>& finished_at) {
  const AtScopeExit release([&run] {
    run.peers.stop();
    run.saver.release();
    run.session.shut();
    cuda::wait_for_releases();
  });
  // The GPU may hang in a collective with a rank that is lost.
  if (how != Closing::together && run.group.size() > 1) cuda::postpone_releases(true);
  const LastSave last = end_last_save(run, how);
  const std::uint64_t floor = owe_last_snapshots(run, last.is_agreed);
  const Timeline& timeline = run.saver.timeline();
  // A healthy job, too, may close while it handles an exception. Then the others deliver the newest as well.
  const bool hopes = how == Closing::alone && !last.is_agreed && timeline.newest() != timeline.newest_whole();
  if (const auto step = timeline.uncaptured_step()) {
    run.warn(cat("step ", *step, " was offered but not captured, so the run ends ",
                 timeline.newest() ? cat("at step ", timeline.newest()->id.step) : "without it",
                 ". Save the last step with `persist`, or use `finish`"));
  }
  std::exception_ptr failure;
  try {
    wait_for_writes(run, hopes ? timeline.newest()->sequence : floor, last.leaves_others);
    wait_for_nodes(run, how, last.leaves_others);
    const auto held = hopes ? run.session.find_snapshot(timeline.newest()->sequence) : std::nullopt;
    if (held && !held->state.durable)
      run.warn(
          cat("step ", timeline.newest()->id.step, " is not durable, since not all ranks have delivered it"));
  } catch (const Error& error) {
    if (error.code() == ErrorCode::timeout) throw;
    failure = std::current_exception();
  }
  // A directory's first rank speaks for all in it.
  const bool is_durable = !failure && last.is_agreed && !last.leaves_others && timeline.newest();
  const bool speaks = !failure && run.session.rank() == 0;
  const bool uploads = run.peers.own_disks() ? !failure && !last.leaves_others : speaks;
  const auto finished = speaks ? finished_at : std::nullopt;
  try {
    if (uploads && run.has_remote && how != Closing::abandon) wait_for_upload(run, finished);
  } catch (const Error&) {
    failure = std::current_exception();
  }
  run.peers.close(!last.leaves_others, !is_durable);
  run.peers.report(run.warn);
  run.session.request(protocol::Close{finished, last.leaves_others}, "the daemon to close the run");
  if (failure) std::rethrow_exception(failure);
  run.saver.raise_drop();
}

}  // namespace ckptd
