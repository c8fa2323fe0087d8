#include "store/format/history.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "store/format/baseline.hpp"
#include "store/format/catalog.hpp"
#include "store/format/files.hpp"
#include "store/format/locks.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {
namespace {

constexpr std::string_view kRecentMagic = "ckptdrec";
constexpr std::size_t kMostRecent = 64;

std::vector<CheckpointId> read_recent(Disk& disk) {
  try {
    const auto bytes = read_file(disk, paths::kRecent, 4 * kKiB);
    if (bytes) return unseal<std::vector<CheckpointId>>(kRecentMagic, *bytes, paths::kRecent);
  } catch (const CorruptCheckpoint&) {
    return {};  // it is not synced, and after a power cut listings are fresh
  }
  return {};
}

std::string read_checked(Disk& disk, const std::string& path, const std::string& checksum) {
  auto bytes = read_file(disk, path, limits::kManifestBytes);
  if (!bytes) fail(ErrorCode::corrupt, disk.label(path), " is missing");
  if (to_hex(hash_of(*bytes)) != checksum) fail(ErrorCode::corrupt, disk.label(path), " fails its checksum");
  return std::move(*bytes);
}

}  // namespace

std::vector<CheckpointId> list_checkpoints(Disk& disk) {
  std::vector<CheckpointId> ids;
  for (const std::string& name : disk.list(paths::kCheckpoints)) {
    if (const auto id = CheckpointId::parse(name); id && id->name() == name) ids.push_back(*id);
  }
  std::sort(ids.begin(), ids.end());
  for (const CheckpointId& id : read_recent(disk)) {
    const auto place = std::lower_bound(ids.begin(), ids.end(), id);
    if ((place == ids.end() || *place != id) && disk.exists(paths::checkpoint(id))) ids.insert(place, id);
  }
  return ids;
}

void note_recent(Disk& disk, const CheckpointId& id) {
  std::vector<CheckpointId> ids = read_recent(disk);
  std::erase(ids, id);
  if (ids.size() >= kMostRecent) ids.erase(ids.begin());
  ids.push_back(id);
  replace_hint(disk, paths::kRecent, seal(kRecentMagic, ids));
}

bool is_given_up(Disk& disk, const CheckpointId& id) {
  return is_given_up_marker(read_file(disk, paths::record(id), limits::kLargestRecordBytes).value_or("")) ||
         disk.exists(paths::given_up(id));
}

std::optional<std::string> read_record_text(Disk& disk, const CheckpointId& id) {
  const std::string path = paths::record(id);
  auto text = read_file(disk, path, limits::kLargestRecordBytes);
  if (!text) {
    // A deleter makes the tombstone first and removes it last, and a writer makes the commit marker after the
    // record. In this order, neither can pass for a loss.
    if (disk.exists(paths::tombstone(id)) || !disk.exists(paths::commit_marker(id))) return std::nullopt;
    text = read_file(disk, path, limits::kLargestRecordBytes);
    if (!text && (disk.exists(paths::tombstone(id)) || !disk.exists(paths::commit_marker(id))))
      return std::nullopt;
    if (!text) fail(ErrorCode::corrupt, disk.label(path), " is missing");
  }
  if (is_given_up_marker(*text)) return std::nullopt;
  return text;
}

Record parse_record_of(Disk& disk, const CheckpointId& id, std::string_view text) {
  const std::string label = disk.label(paths::record(id));
  Record record = Record::parse(text, label);
  if (record.id != id) fail(ErrorCode::corrupt, label, " belongs to checkpoint ", record.id.name());
  return record;
}

std::optional<Record> read_record(Disk& disk, const CheckpointId& id) {
  const auto text = read_record_text(disk, id);
  return text ? std::optional(parse_record_of(disk, id, *text)) : std::nullopt;
}

void rewrite_record(Disk& disk, const CheckpointId& id) {
  if (const auto text = read_record_text(disk, id)) replace_file(disk, paths::record(id), *text);
}

History History::read(Disk& disk) {
  History history;
  auto marks = read_all_marks(disk);
  for (const CheckpointId& id : list_checkpoints(disk)) {
    try {
      if (auto record = read_record(disk, id)) {
        history.entries.emplace(id, Entry{std::move(*record), marks[id]});
      } else {
        history.unfinished.push_back(id);
      }
    } catch (const CorruptCheckpoint& error) {
      history.damaged[id] = error.what();
    }
  }
  set_standings(history.entries, read_troubles(disk));
  return history;
}

void set_standings(std::map<CheckpointId, Entry>& entries, const Troubles& troubles) {
  for (auto& [id, entry] : entries) entry.standing = troubles.standing_of(id);
}

std::optional<Record> newest_record(Disk& disk, const std::function<bool(const Record&)>& accept) {
  auto ids = list_checkpoints(disk);
  for (auto id = ids.rbegin(); id != ids.rend(); ++id) {
    try {
      if (auto record = read_record(disk, *id); record && (!accept || accept(*record))) return record;
    } catch (const CorruptCheckpoint&) {
      continue;
    }
  }
  // A deleter may have removed what was listed, which it does only after committing something newer.
  return list_checkpoints(disk) == ids ? std::nullopt : newest_record(disk, accept);
}

std::optional<Record> newest_record_above(Disk& disk, Standing worst,
                                          const std::function<bool(const Record&)>& accept) {
  const Troubles troubles = read_troubles(disk);
  auto found = newest_record(disk, [&](const Record& record) {
    return troubles.standing_of(record.id) < worst && (!accept || accept(record));
  });
  return found || troubles.list.empty() ? found : newest_record(disk, accept);
}

bool holds_checkpoints(Disk& disk) {
  const auto ids = list_checkpoints(disk);
  try {
    return std::any_of(ids.rbegin(), ids.rend(),
                       [&disk](const auto& id) { return read_record(disk, id).has_value(); });
  } catch (const CorruptCheckpoint&) {
    return true;
  }
}

std::vector<CheckpointId> ranked(const std::map<CheckpointId, Entry>& entries, const Ranking& ranking) {
  std::vector<std::tuple<bool, double, CheckpointId>> scored;
  for (const auto& [id, entry] : entries) {
    const auto value = metric_mean(entry.record.metrics, ranking.metric);
    if (entry.record.healthy && value && std::isfinite(*value))
      scored.emplace_back(entry.standing < ranking.last_from(), ranking.maximize ? *value : -*value, id);
  }
  std::sort(scored.rbegin(), scored.rend());
  std::vector<CheckpointId> ids;
  ids.reserve(scored.size());
  for (const auto& [is_eligible, score, id] : scored) ids.push_back(id);
  return ids;
}

std::shared_ptr<const Lending> read_lending(Disk& disk, const Record& record) {
  if (record.manifests.size() == 1) return nullptr;
  const std::string path = paths::shared(record.id);
  return std::make_shared<Lending>(
      SharedChunks::parse(read_checked(disk, path, record.shared), disk.label(path)));
}

Manifest ManifestReader::read(std::uint32_t rank) const {
  const std::string path = paths::manifest(record_.id, rank);
  Manifest manifest =
      Manifest::parse(read_checked(disk_, path, record_.manifests.at(rank)), disk_.label(path));
  const SnapshotHeader& header = manifest.header;
  if (header.id != record_.id || header.nonce != record_.nonce || header.rank != rank ||
      header.world_size != record_.manifests.size() || header.job_size != record_.job_size ||
      (record_.is_share() && header.job_rank != record_.job_ranks.at(rank))) {
    fail(ErrorCode::corrupt, disk_.label(path), " belongs to another checkpoint");
  }
  if (lending_) lending_->resolve(manifest, disk_.label(path));
  return manifest;
}

Marks read_marks(Disk& disk, const CheckpointId& id) {
  return {disk.exists(paths::mark(id, kPinMark)), disk.exists(paths::mark(id, kRegularMark)),
          disk.exists(paths::mark(id, kProtectMark))};
}

std::map<CheckpointId, Marks> read_all_marks(Disk& disk) {
  std::map<CheckpointId, Marks> all;
  for (const std::string& name : disk.list(paths::kMarks)) {
    const std::size_t dot = name.find('.');
    const auto id = CheckpointId::parse(name.substr(0, dot));
    if (!id || dot == std::string::npos) continue;
    const std::string mark = name.substr(dot + 1);
    Marks& marks = all[*id];
    marks.pinned = marks.pinned || mark == kPinMark;
    marks.regular = marks.regular || mark == kRegularMark;
    marks.protect = marks.protect || mark == kProtectMark;
  }
  return all;
}

void set_mark(Disk& disk, const CheckpointId& id, const char* mark, bool on) {
  if (!on && !disk.exists(paths::mark(id, mark))) return;
  if (on) {
    disk.make_directory(paths::kMarks);
    disk.sync_directory(".");
    touch_file(disk, paths::mark(id, mark));
  } else {
    disk.remove(paths::mark(id, mark));
  }
  disk.sync_directory(paths::kMarks);
}

void set_pinned(Disk& disk, const CheckpointId& id, bool pinned) {
  const auto lock = lock_on_all_nodes(disk, paths::kPinLock, 60);
  if (!disk.exists(paths::record(id)) && !Catalog::read(disk).value_or(Catalog{}).holds(id))
    fail(ErrorCode::not_found, "checkpoint ", id.name(), " has been removed");
  set_mark(disk, id, kPinMark, pinned);
}

std::set<std::string> damaged_packs(Disk& disk) {
  const auto names = disk.list(paths::kDamaged);
  return {names.begin(), names.end()};
}

void mark_damaged(Disk& disk, const std::string& pack) {
  if (!pack_owner(pack)) fail(ErrorCode::invalid_argument, in_quotes(pack), " is not the name of a pack");
  disk.make_directory(paths::kDamaged);
  touch_file(disk, cat(paths::kDamaged, '/', pack));
  disk.sync_directory(paths::kDamaged);
  disk.sync_directory(".");
}

bool is_healthy(Disk& disk, const SnapshotHeader& header, const Description& description,
                const Record* previous, const std::vector<std::uint32_t>& nonfinite) {
  if (!loss_is_finite(description.metrics)) return false;

  if (nonfinite.empty()) return true;
  std::optional<Manifest> baseline;
  const auto serves = [&](const Record& record) {
    if (!record.healthy || record.id >= header.id) return false;
    try {
      baseline = read_manifest(disk, record, header.rank % record.manifests.size());
      return true;
    } catch (const CorruptCheckpoint&) {
      return false;
    }
  };
  if (previous == nullptr || !serves(*previous)) newest_record(disk, serves);
  if (!baseline) return !was_finite_at_first(disk, header.rank, description, nonfinite);
  std::unordered_set<std::string_view> finite;
  for (const Array& array : baseline->description.arrays) finite.insert(array.name);
  for (const std::uint32_t index : baseline->nonfinite_arrays)
    finite.erase(baseline->description.arrays[index].name);
  return std::none_of(nonfinite.begin(), nonfinite.end(),
                      [&](std::uint32_t index) { return finite.contains(description.arrays[index].name); });
}

}  // namespace ckptd
