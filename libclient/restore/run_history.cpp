#include "libclient/restore/run_history.hpp"

#include "common/state/json.hpp"
#include "store/disk/view.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"
#include "store/format/shares.hpp"

namespace ckptd {

Catalog read_catalog(Disk& disk) {
  auto catalog = Catalog::read(disk);
  if (!catalog) {
    fail(ErrorCode::io, disk.label(paths::kCatalog),
         " is missing or damaged, so what the remote holds is not known. Open the run again");
  }
  return std::move(*catalog);
}

std::vector<CheckpointInfo> read_history(Disk& disk, bool has_remote) {
  auto entries = History::read(disk).entries;
  if (has_remote) entries = with_remote(std::move(entries), read_catalog(disk));
  std::vector<CheckpointInfo> infos;
  infos.reserve(entries.size());
  for (const auto& [id, entry] : entries) infos.push_back(entry.record.info(disk.root(), entry.marks));
  return infos;
}

std::optional<CheckpointInfo> latest_among(Disk& disk, const std::vector<CheckpointInfo>& infos) {
  if (infos.empty()) return std::nullopt;
  const Troubles troubles = read_troubles(disk);
  const auto kept = std::find_if(infos.rbegin(), infos.rend(), [&troubles](const CheckpointInfo& info) {
    return troubles.standing_of({info.attempt, info.step}) != Standing::abandoned;
  });
  return kept != infos.rend() ? *kept : infos.back();
}

std::optional<CheckpointInfo> read_latest(Disk& disk, bool has_remote) {
  if (has_remote) return latest_among(disk, read_history(disk, true));
  const auto record = newest_record_above(disk, Standing::abandoned);
  return record ? std::optional(record->info(disk.root(), read_marks(disk, record->id))) : std::nullopt;
}

bool has_any_checkpoint(Disk& disk, bool has_remote) {
  for (const std::string& folder : folders_of_node(disk)) {
    if (holds_checkpoints(*folder_of(disk, folder))) return true;
  }
  const Catalog catalog = has_remote ? read_catalog(disk) : Catalog{};
  return !catalog.whole.empty() || !catalog.damaged.empty();
}

std::optional<CheckpointInfo> info_of_commit(Disk& disk, const Session& session, const Ticket& ticket) {
  const auto committed = session.committed(ticket);
  // The disk is asked only for what a daemon did not live to tell, or could not fit into its message.
  const auto record = committed && !committed->record.empty()
                          ? Record::parse(committed->record, "the daemon's answer")
                          : read_record(disk, ticket.id);
  if (!record) return std::nullopt;
  Marks marks = read_marks(disk, ticket.id);
  marks.regular = marks.regular || (committed && committed->promoted);
  return record->info(disk.root(), marks);
}

CheckpointInfo info_of_snapshot(const SnapshotHeader& header, const Description& description) {
  return {.step = header.id.step,
          .attempt = header.id.attempt,
          .time = header.time,
          .metrics = description.metrics,
          .metadata = from_json(description.metadata),
          .raw_bytes = description.raw_bytes(),
          .temporary = true};
}

}  // namespace ckptd
