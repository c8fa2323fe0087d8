#include "cli/snapshot_export.hpp"

#include <algorithm>
#include <atomic>

#include "cli/adapter_files.hpp"
#include "cli/transfer.hpp"
#include "common/state/simd.hpp"
#include "exchange/batch.hpp"
#include "libclient/follow/ring_feed.hpp"
#include "store/format/run_file.hpp"

namespace ckptd::cli {
namespace {

constexpr int kSnapshotExportTries = 3;
constexpr double kExportLease_s = 600;

std::vector<std::uint32_t> scan_for_nonfinite(const Part& part) {
  const auto& arrays = part.manifest.description.arrays;
  std::vector<std::atomic<bool>> found(arrays.size());
  part.read({.deliver = [&](const ChunkPlace& place, std::span<const std::byte> bytes) {
    if (simd::has_nonfinite(arrays[place.array].dtype, bytes)) found[place.array] = true;
  }});
  return indices_set_in(found);
}

std::optional<ExportedSnapshot> export_live(Disk& disk, const LiveSnapshot& snapshot,
                                            exchange::ExportOptions& options) {
  std::vector<Part> parts = snapshot.parts(LiveSnapshot::Comparing::all);
  const std::uint32_t ranks = parts[0].manifest.header.world_size;
  if (parts.size() < ranks) {
    warn_on_stderr(cat("this node holds step ", snapshot.id().step, " of only ", parts.size(),
                       " of the job's ", ranks, " ranks, so the latest checkpoint is exported"));
    return std::nullopt;
  }
  std::vector<std::vector<std::uint32_t>> nonfinite(parts.size());
  std::ranges::transform(parts, nonfinite.begin(), scan_for_nonfinite);
  CheckpointInfo info = snapshot.info(disk, parts, std::move(nonfinite));
  Record record;
  record.id = snapshot.id();
  record.metadata = std::move(info.metadata);
  record.healthy = info.healthy;

  const Assembly state(disk, std::move(parts), exchange::whole_viewer(options.from_rank, ranks));
  options.found_config_file = find_trainer_config(disk.root(), record);
  Progress progress(cat("exporting step ", record.id.step));
  return ExportedSnapshot{std::move(record),
                          exchange::export_states({&state, 1}, options, watch_transfer(progress))};
}

}  // namespace

std::optional<ExportedSnapshot> export_snapshot(Disk& disk, exchange::ExportOptions options) {
  const auto run = RunFile::read(disk);
  if (!run) return std::nullopt;
  const Fd directory = open_directory(disk.root());
  RingFeed feed(warn_on_stderr, {});
  for (int tries = 1;; ++tries) {
    protocol::Follow request{.uuid = run->uuid, .lease_s = kExportLease_s, .is_firm = true};
    if (const auto latest = newest_record_above(disk, Standing::abandoned)) request.after = latest->id;
    try {
      const auto snapshot = feed.newest(directory.get(), request, kAnswerTimeout_s);
      const bool is_in_history = snapshot && snapshot->belongs_to(disk) &&
                                 run->troubles.standing_of(snapshot->id()) != Standing::abandoned;
      return is_in_history ? export_live(disk, *snapshot, options) : std::nullopt;
    } catch (const Overtaken& error) {
      if (tries < kSnapshotExportTries) continue;
      fail(error.code(), error.what(), ", as it did with the ", tries - 1,
           " before. Have one written with `ckpt persist`, and export that");
    }
  }
}

}  // namespace ckptd::cli
