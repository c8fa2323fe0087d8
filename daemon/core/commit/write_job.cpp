#include "daemon/core/commit/write_job.hpp"

#include "daemon/core/commit/ring_chunks.hpp"
#include "daemon/core/upkeep/space.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

// A directory that was emptied may hold a new run by now, in which this snapshot must not land.
bool knows_attempt_of(Disk& disk, const SnapshotHeader& header) {
  const auto attempt = Attempt::read(disk, header.id.attempt);
  return attempt ? attempt->nonce == header.nonce : disk.exists(paths::attempt(header.id.attempt));
}

Snapshot validated_snapshot(WriteJob& job) {
  Snapshot snapshot;
  try {
    snapshot = job.slot->snapshot(job.pool);
  } catch (const CorruptCheckpoint&) {
    job.fault = WriteJob::Fault::unreadable;
    throw;
  }
  job.header = snapshot.header;
  job.remade_attempt = remake_attempt(*job.target.disk, job.target.uuid, snapshot.header.id.attempt);
  if (!knows_attempt_of(*job.target.disk, snapshot.header)) {
    job.fault = WriteJob::Fault::run_deleted;
    fail(ErrorCode::not_found, "the run in ", in_quotes(job.target.disk->root()), " was deleted");
  }
  if (snapshot.header.world_size != job.world_size) {
    job.fault = WriteJob::Fault::lasting;
    fail(ErrorCode::corrupt, "a snapshot in shared memory was overwritten");
  }
  return snapshot;
}

void remake_directories(const RunTarget& target) {
  Disk& disk = *target.disk;
  if (disk.exists(paths::kCheckpoints) && disk.exists(paths::kPacks)) return;
  disk.make_directory(paths::kCheckpoints);
  disk.make_directory(paths::kPacks);
  disk.sync_directory(".");
  target.archive->inspect();  // so that it forgets the checkpoints that are gone
}

std::uint32_t attempt_of_newest_record(Disk& disk) {
  try {
    const auto record = newest_record(disk);
    return record ? record->id.attempt : 0;
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace

void WriteJob::run(Pacer& pacer, const std::function<void(double)>& sleep_s) {
  try {
    const Snapshot validated = validated_snapshot(*this);
    remake_directories(target);
    const auto write = [&](const ChunkSource& source) {
      retry_with_room(
          [&] {
            result = work({source, target, deleter, pacer});
          },
          [this] { return deleter.free_space(); });
    };
    snapshot.streamed
        ? write(StreamedChunks(validated, slot->window(), sleep_s, target.config.client.timeout_s))
        : write(PooledChunks(validated));
  } catch (const SnapshotLost& lost) {
    result = {.state = CommitState::given_up, .why_given_up = lost.what(), .is_lost = true};
  } catch (const TooLarge&) {
    fault = Fault::lasting;
    throw;
  } catch (const Error& error) {
    // Among ranks it goes on trying, since the others must hear that it gives up.
    if (is_withdrawn() && world_size == 1) {
      result = {.state = CommitState::given_up, .why_given_up = error.what(), .is_lost = true};
      return;
    }
    newest_committed_attempt = attempt_of_newest_record(*target.disk);
    throw;
  }
}

}  // namespace ckptd
