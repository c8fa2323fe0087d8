#include "store/format/shares.hpp"

#include <algorithm>

#include "store/disk/view.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"

namespace ckptd {

std::vector<std::string> folders_of_node(Disk& disk) {
  std::vector<std::string> folders{""};
  for (const std::string& name : disk.list(paths::kCopies)) {
    if (name.find_first_not_of("0123456789") == std::string::npos)
      folders.push_back(cat(paths::kCopies, '/', name));
  }
  std::ranges::sort(folders);
  return folders;
}

std::uint32_t newest_attempt_of_node(Disk& disk) {
  std::uint32_t newest = 0;
  for (const std::string& folder : folders_of_node(disk))
    newest = std::max(newest, newest_attempt(*folder_of(disk, folder)));
  return newest;
}

std::vector<CheckpointId> list_checkpoints_of_node(Disk& disk) {
  std::set<CheckpointId> ids;
  for (const std::string& folder : folders_of_node(disk)) {
    for (const CheckpointId& id : list_checkpoints(*folder_of(disk, folder))) ids.insert(id);
  }
  return {ids.begin(), ids.end()};
}

History read_history_of_node(Disk& disk) {
  History history;
  for (const std::string& folder : folders_of_node(disk)) {
    History more = History::read(*folder_of(disk, folder));
    history.entries.merge(more.entries);
    for (const auto& [id, entry] : more.entries) {
      Entry& known = history.entries.at(id);
      known.marks.add(entry.marks);
      known.record.healthy = known.record.healthy && entry.record.healthy;
    }
    history.damaged.merge(more.damaged);
  }
  return history;
}

bool holds_shares(Disk& disk) {
  return disk.exists(paths::kCopies) || newest_record(disk).value_or(Record{}).is_share();
}

std::optional<StoredParts> StoredParts::find(Disk& disk, const CheckpointId& id) {
  std::optional<StoredParts> parts;
  if (auto record = read_record(disk, id)) parts.emplace(folder_of(disk, ""), std::move(*record));
  if (parts && parts->is_complete()) return parts;
  for (const std::string& name : folders_of_node(disk)) {
    const auto folder = folder_of(disk, name);
    auto copy = name.empty() ? std::nullopt : read_record(*folder, id);
    if (copy && !parts) {
      parts.emplace(folder, std::move(*copy));
    } else if (copy && copy->nonce == parts->record().nonce &&
               copy->size_of_job() == parts->record().size_of_job()) {
      parts->add(folder, std::move(*copy));
    }
  }
  return parts;
}

StoredParts StoredParts::around(Disk& disk, const Record& record) {
  auto found = record.is_share() || disk.exists(paths::kCopies) ? find(disk, record.id) : std::nullopt;
  return found ? std::move(*found) : StoredParts(folder_of(disk, ""), record);
}

void StoredParts::add(std::shared_ptr<Disk> folder, Record record) {
  RankSet ranks = record.ranks();
  ranks_.add(ranks);
  shares_.push_back(std::make_shared<Share>(Share{std::move(folder), std::move(record), std::move(ranks)}));
}

bool StoredParts::is_healthy() const {
  return std::ranges::all_of(shares_, [](const auto& share) { return share->record.healthy; });
}

std::string StoredParts::explain_gap(const Disk& disk) const {
  const std::uint32_t size = record().size_of_job();
  return cat(
      in_quotes(disk.root()), " has the parts of only ", ranks_.describe(), " of step ", record().id.step,
      ". The job had ", size, " ranks and storage.shared = false, so other nodes have those of ",
      ranks_.missing(size).describe(),
      ". Resume with that setting, or join the nodes' directories with `ckpt cp DIRECTORY... DESTINATION`");
}

StoredParts::Share& StoredParts::share_of(std::uint32_t rank) const {
  for (const auto& share : shares_) {
    if (share->ranks.contains(rank)) return *share;
  }
  fail(ErrorCode::not_found, "the part of rank ", rank, " of step ", record().id.step, " is not here");
}

Manifest StoredParts::read(std::uint32_t rank) const {
  Share& share = share_of(rank);
  const auto& ranks = share.record.job_ranks;
  const auto number = share.record.is_share() ? std::ranges::find(ranks, rank) - ranks.begin() : rank;
  if (std::cmp_greater_equal(number, share.record.manifests.size()))
    fail(ErrorCode::corrupt, share.disk->label(paths::record(record().id)), " lacks the manifest of rank ",
         rank);
  if (!share.reader) share.reader.emplace(*share.disk, share.record);
  Manifest manifest = share.reader->read(static_cast<std::uint32_t>(number));
  manifest.header = manifest.header.in_job();
  return manifest;
}

}  // namespace ckptd
