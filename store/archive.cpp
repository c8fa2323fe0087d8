#include "store/archive.hpp"

#include "common/json.hpp"
#include "common/system.hpp"
#include "store/chunk_reader.hpp"
#include "store/files.hpp"

namespace ckptd {
namespace {

constexpr double kPinLockTimeout_s = 10;

void read_back(Disk& disk, const Record& record, Validation validate, Pacer& pacer) {
  const Manifest manifest = read_manifest(disk, record);
  for (const Pack& pack : manifest.packs) {
    if (disk.size_of(paths::pack(pack.name)) == pack.size_bytes) continue;
    throw DamagedPack(pack.name,
                      cat(disk.label(paths::pack(pack.name)), " does not have the size that was written"));
  }
  if (validate == Validation::full) read_chunks(disk, manifest, {.poll = [&pacer] { pacer.on_progress(); }});
}

}  // namespace

Archive::Access Archive::lock(double timeout_s) {
  auto lock = wait_for_lock(*disk_, paths::kWriteLock, timeout_s);
  const std::uint64_t note = random_u64() | 1;
  const std::uint64_t mine = std::exchange(note_, 0);
  if (lock->swap_note(note) != mine || mine == 0) reload();
  note_ = note;
  return {*this, std::move(lock)};
}

Archive::Access Archive::inspect() {
  reload();
  return {*this, nullptr};
}

void Archive::reload() {
  History found = History::read(*disk_);
  history_ = {{}, std::move(found.damaged), std::move(found.unfinished)};
  pack_users_.clear();
  unused_packs_.clear();
  removed_.clear();
  for (auto& [id, entry] : found.entries) add(std::move(entry));
  look_for_leftovers_ = true;
}

void Archive::add(Entry entry) {
  for (const auto& [name, size] : entry.record.packs) ++pack_users_[name];
  const CheckpointId id = entry.record.id;
  std::erase(history_.unfinished, id);
  history_.entries.emplace(id, std::move(entry));
}

std::optional<Manifest> Archive::Access::newest_manifest(const CheckpointId& before, bool healthy_only) {
  const auto& entries = archive_.history_.entries;
  for (auto item = std::make_reverse_iterator(entries.lower_bound(before)); item != entries.rend(); ++item) {
    if (healthy_only && !item->second.record.healthy) continue;
    try {
      return read_manifest(disk_, item->second.record);
    } catch (const CorruptCheckpoint&) {
      continue;
    }
  }
  return std::nullopt;
}

// A daemon may die, or a sync may fail, between the commit and the word of it.
Entry* Archive::Access::already_committed(const SnapshotHeader& header) {
  std::optional<Record> record;
  try {
    record = read_record(disk_, header.id);
  } catch (const CorruptCheckpoint&) {
    // The ring still has what this record stood for, so it is written anew.
    if (disk_.exists(paths::record(header.id)))
      disk_.rename(paths::record(header.id), paths::tombstone(header.id));
    clear_directory(header.id);
    archive_.reload();
  }
  if (record.has_value() != archive_.history_.entries.contains(header.id)) archive_.reload();
  if (!record) return nullptr;
  if (record->nonce != header.nonce)
    fail(ErrorCode::busy, "another job has committed ", disk_.label(paths::checkpoint(header.id)));
  if (!disk_.exists(paths::witness(header.id))) {
    // Its last sync may have failed, and a second sync of the same entry would prove nothing.
    replace_file(disk_, paths::record(header.id), record->serialize());
    touch_file(disk_, paths::witness(header.id));
  }
  return &archive_.history_.entries.at(header.id);
}

const Entry& Archive::Access::commit(const Snapshot& snapshot, Cause cause, bool protect,
                                     const WriteOptions& options, Pacer& pacer) {
  const SnapshotHeader& header = snapshot.header;
  if (Entry* entry = already_committed(header)) {
    if (is_regular(cause) && entry->temporary()) set_mark(disk_, header.id, kRegularMark, true);
    if (protect && !entry->protect()) set_mark(disk_, header.id, kProtectMark, true);
    entry->marks = read_marks(disk_, header.id);
    return *entry;
  }
  const Record draft{.id = header.id,
                     .nonce = header.nonce,
                     .time = header.time,
                     .reason = std::string(reason_of(cause)),
                     .detail = std::string(detail_of(cause)),
                     .metrics = snapshot.description.metrics,
                     .metadata = from_json(snapshot.description.metadata),
                     .raw_bytes = snapshot.description.raw_bytes(),
                     .validated = options.validate != Validation::off,
                     .temporary = !is_regular(cause),
                     .protect = protect};
  // Until the commit is known to have worked, the disk may hold more than this object knows of.
  const std::uint64_t note = std::exchange(archive_.note_, 0);
  Record record;
  try {
    record = write(snapshot, draft, options, pacer);
  } catch (const DamagedPack& damage) {
    if (pack_owner(damage.pack()) == header.id) throw;
    mark_damaged(disk_, damage.pack());
    WriteOptions alone = options;
    alone.differential = false;
    record = write(snapshot, draft, alone, pacer);
  }
  archive_.add({std::move(record), {}});
  archive_.note_ = note;
  return archive_.history_.entries.at(header.id);
}

Record Archive::Access::write(const Snapshot& snapshot, Record record, const WriteOptions& options,
                              Pacer& pacer) {
  const CheckpointId& id = record.id;
  std::optional<Parent> parent;
  std::uint64_t expected_bytes = record.raw_bytes;
  if (auto manifest = options.differential ? newest_manifest(id, false) : std::nullopt) {
    const std::uint64_t before = archive_.history_.entries.at(manifest->header.id).record.written_bytes;
    expected_bytes = std::min(expected_bytes, before + before / 2);
    parent.emplace(disk_, std::move(*manifest));
  }
  const bool preallocate = options.preallocate && expected_bytes > kChunkBytes;
  NewPacks packs(disk_, snapshot.header, options.max_file_bytes, preallocate ? expected_bytes : 0);
  const Manifest manifest = write_chunks(disk_, snapshot, parent ? &*parent : nullptr, packs, options, pacer);
  parent.reset();
  disk_.sync_directory(paths::kPacks);

  const std::string manifest_bytes = manifest.serialize();
  record.manifests = {to_hex(hash_of(manifest_bytes))};
  record.written_bytes = manifest_bytes.size();
  for (const Pack& pack : manifest.packs) {
    record.packs[pack.name] = pack.size_bytes;
    if (pack_owner(pack.name) == id) record.written_bytes += pack.size_bytes;
  }
  record.healthy = loss_is_finite(record.metrics);
  if (record.healthy && !manifest.nonfinite_arrays.empty()) {
    const auto baseline = newest_manifest(id, true);
    record.healthy =
        !baseline || !newly_nonfinite(manifest.description, manifest.nonfinite_arrays, *baseline);
  }

  if (disk_.exists(paths::checkpoint(id))) clear_directory(id);
  disk_.make_directory(paths::checkpoint(id));
  disk_.sync_directory(paths::kCheckpoints);
  replace_file(disk_, paths::manifest(id, snapshot.header.rank), manifest_bytes);
  if (options.validate != Validation::off) read_back(disk_, record, options.validate, pacer);

  packs.keep();  // from here on a failure may still have left the record
  if (!publish_file(disk_, paths::record(id), record.serialize())) {
    fail(ErrorCode::busy, "another job has committed ", disk_.label(paths::checkpoint(id)));
  }
  touch_file(disk_, paths::witness(id));
  return record;
}

std::vector<CheckpointId> Archive::Access::plan(const Retention& retention) {
  auto& entries = archive_.history_.entries;
  // The checkpoint that all else yields to must not be one that somebody deleted by hand.
  const auto fallback = std::find_if(entries.rbegin(), entries.rend(),
                                     [](const auto& item) { return item.second.record.healthy; });
  if (fallback != entries.rend() && !disk_.exists(paths::record(fallback->first))) archive_.reload();
  for (auto& [id, entry] : entries) entry.marks.pinned = false;
  for (const auto& [id, marks] : read_all_marks(disk_)) {
    if (const auto found = entries.find(id); found != entries.end()) found->second.marks = marks;
  }
  const auto damaged = damaged_packs(disk_);
  if (damaged.empty()) return plan_removals(entries, retention);
  // A checkpoint known to be damaged must not take the place of a whole one. It goes when its elders have.
  auto whole = entries;
  std::erase_if(whole, [&damaged](const auto& item) {
    const auto& packs = item.second.record.packs;
    return std::any_of(packs.begin(), packs.end(),
                       [&](const auto& pack) { return damaged.contains(pack.first); });
  });
  const auto among_whole = plan_removals(whole, retention);
  auto removals = plan_removals(entries, retention);
  std::erase_if(removals, [&](const CheckpointId& id) {
    return whole.contains(id) && !std::binary_search(among_whole.begin(), among_whole.end(), id);
  });
  return removals;
}

std::vector<CheckpointId> Archive::Access::remove(const std::vector<CheckpointId>& ids) {
  if (ids.empty()) return {};
  const auto pin_lock = wait_for_lock(disk_, paths::kPinLock, kPinLockTimeout_s);
  const std::uint64_t note = std::exchange(archive_.note_, 0);
  std::vector<CheckpointId> taken;
  for (const CheckpointId& id : ids) {
    if (read_marks(disk_, id).pinned) continue;
    if (disk_.exists(paths::record(id))) {
      disk_.rename(paths::record(id), paths::tombstone(id));
    } else if (disk_.exists(paths::checkpoint(id))) {
      touch_file(disk_, paths::tombstone(id));
    }
    taken.push_back(id);
    archive_.removed_.push_back(id);
    if (archive_.history_.damaged.erase(id) > 0) archive_.look_for_leftovers_ = true;
    const auto node = archive_.history_.entries.extract(id);
    if (node.empty()) continue;
    for (const auto& [name, size] : node.mapped().record.packs) {
      if (--archive_.pack_users_[name] > 0) continue;
      archive_.pack_users_.erase(name);
      archive_.unused_packs_.push_back(name);
    }
  }
  archive_.note_ = note;
  return taken;
}

// Removes the files that ckptd wrote into a checkpoint's directory, which holds no record.
void Archive::Access::clear_directory(const CheckpointId& id) {
  const std::string directory = paths::checkpoint(id);
  for (const char* mark : {kRegularMark, kProtectMark}) set_mark(disk_, id, mark, false);
  if (!disk_.exists(directory)) return;
  disk_.sync_directory(directory);
  disk_.remove(paths::witness(id));
  for (const std::string& name : disk_.list(directory)) {
    if (is_temporary_name(name) || (name.starts_with("rank-") && name.ends_with(".manifest"))) {
      disk_.remove(cat(directory, '/', name));
    }
  }
  disk_.sync_directory(directory);
  disk_.remove(paths::tombstone(id));
  disk_.remove_directory(directory);
}

void Archive::Access::sweep(Pacer& pacer) {
  const std::uint64_t note = std::exchange(archive_.note_, 0);
  auto directories = std::exchange(archive_.removed_, {});
  auto packs = std::exchange(archive_.unused_packs_, {});
  // Only a real lock proves that an unfinished checkpoint is not being written right now.
  if (std::exchange(archive_.look_for_leftovers_, false) && lock_->enforced()) {
    for (const CheckpointId& id : std::exchange(archive_.history_.unfinished, {})) directories.push_back(id);
    packs = disk_.list(paths::kPacks);
  }
  for (const CheckpointId& id : directories) {
    if (!disk_.exists(paths::record(id))) clear_directory(id);
    pacer.on_progress();
  }
  // A checkpoint whose record is unreadable may need any pack that is not newer than itself.
  const auto& damaged = archive_.history_.damaged;
  for (const std::string& name : packs) {
    const auto owner = pack_owner(name);
    if (!owner || archive_.pack_users_.contains(name) || damaged.lower_bound(*owner) != damaged.end())
      continue;
    if (!archive_.history_.entries.contains(*owner) && disk_.exists(paths::record(*owner)))
      continue;  // the listing lagged
    disk_.remove(paths::pack(name));
    disk_.remove(cat(paths::kDamaged, '/', name));
    pacer.on_progress();
  }
  archive_.note_ = note;
}

}  // namespace ckptd
