#include "store/history/archive.hpp"

#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "store/chunks/chunk_reader.hpp"
#include "store/commit/joint.hpp"
#include "store/commit/part.hpp"
#include "store/commit/record_builder.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"
#include "store/format/locks.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {
namespace {

constexpr double kPinLockTimeout_s = 10;

// A daemon may have died between linking a record and syncing it. A power cut would take such a record
// back, so it must not be the reason for removing an older checkpoint. They are among the newest, and have no
// commit marker.
void sync_unconfirmed(Disk& disk, const std::map<CheckpointId, Entry>& entries) {
  auto entry = entries.rbegin();
  for (std::size_t i = 0; i < limits::kSlots && entry != entries.rend(); ++i, ++entry) {
    const CheckpointId& id = entry->first;
    if (!disk.exists(paths::commit_marker(id)) && disk.exists(paths::record(id)))
      disk.sync_directory(paths::checkpoint(id));
  }
}

}  // namespace

Archive::Access Archive::lock(double timeout_s, const std::function<void()>& on_wait) {
  auto lock = lock_on_all_nodes(*disk_, paths::kWriteLock, timeout_s, on_wait);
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
  ledger_ = {};
  unused_packs_.clear();
  removed_.clear();
  for (auto& [id, entry] : found.entries) add(std::move(entry));
  look_for_leftovers_ = true;
}

void Archive::add(Entry entry) {
  const CheckpointId id = entry.record.id;
  std::erase(history_.unfinished, id);
  ledger_.add(history_.entries.emplace(id, std::move(entry)).first->second);
}

const Record* Archive::Access::record_before(const CheckpointId& id) const {
  const auto& entries = archive_.history_.entries;
  const auto after = entries.lower_bound(id);
  return after == entries.begin() ? nullptr : &std::prev(after)->second.record;
}

std::optional<CheckpointId> Archive::Access::parent_for(const CheckpointId& child) {
  auto& unfinished = archive_.history_.unfinished;
  if (std::find(unfinished.begin(), unfinished.end(), child) == unfinished.end()) unfinished.push_back(child);
  const Record* parent = record_before(child);
  return parent != nullptr ? std::optional(parent->id) : std::nullopt;
}

void Archive::Access::adopt(Entry entry) {
  if (!archive_.history_.entries.contains(entry.record.id)) archive_.add(std::move(entry));
}

// The snapshot may be committed already: a daemon may die, or a sync may fail, before the trainer is told.
Entry* Archive::Access::already_committed(const SnapshotHeader& header) {
  std::optional<Record> record;
  try {
    record = read_record(disk_, header.id);
  } catch (const CorruptCheckpoint&) {
    // The record is damaged, but the ring still has its snapshot, so the checkpoint is written anew.
    if (disk_.exists(paths::record(header.id)))
      disk_.rename(paths::record(header.id), paths::tombstone(header.id));
    clear_checkpoint(disk_, header.id, paths::tombstone(header.id));
    archive_.reload();
  }
  if (record.has_value() != archive_.history_.entries.contains(header.id)) archive_.reload();
  if (!record) return nullptr;
  if (record->nonce != header.nonce)
    fail(ErrorCode::busy, "another job has committed ", disk_.label(paths::checkpoint(header.id)));
  if (!disk_.exists(paths::commit_marker(header.id))) {
    rewrite_record(disk_, header.id);  // its last sync may have failed
    touch_file(disk_, paths::commit_marker(header.id));
  }
  return &archive_.history_.entries.at(header.id);
}

const Entry& Archive::Access::commit(const ChunkSource& source, Cause cause, bool protect,
                                     const WriteOptions& options, Pacer& pacer) {
  const SnapshotHeader& header = source.header();
  if (Entry* entry = already_committed(header)) {
    raise_terms(disk_, *entry, {cause, protect});
    archive_.ledger_.add(*entry);
    return *entry;
  }
  // Until the commit is known to have worked, the disk may hold more than this object knows of.
  const std::uint64_t note = std::exchange(archive_.note_, 0);
  archive_.add({write(source, {cause, protect}, options, pacer), {}});
  archive_.note_ = note;
  return archive_.history_.entries.at(header.id);
}

Record Archive::Access::write(const ChunkSource& source, const Terms& terms, const WriteOptions& options,
                              Pacer& pacer) {
  const CheckpointId& id = source.header().id;
  std::optional<ParentCheckpoint> parent;
  if (const Record* before = record_before(id)) parent.emplace(*before);
  const WrittenPart part = write_part(disk_, source, terms, parent ? &*parent : nullptr, {}, options, pacer);
  const std::string manifest_bytes = part.manifest.serialize();
  Record record = record_of_part(part.manifest, manifest_bytes);
  const std::string record_text = record.serialize();

  lock_->confirm();
  if (disk_.exists(paths::checkpoint(id))) clear_checkpoint(disk_, id, paths::tombstone(id));
  note_recent(disk_, id);
  disk_.make_directory(paths::checkpoint(id));
  disk_.sync_directory(paths::kCheckpoints);
  replace_file(disk_, paths::manifest(id, 0), manifest_bytes);
  if (options.validate != Validation::off) read_manifest(disk_, record);
  lock_->confirm();
  part.packs->keep();  // from here on a failure may still have left the record
  if (!publish_file(disk_, paths::record(id), record_text)) {
    fail(ErrorCode::busy, "another job has committed ", disk_.label(paths::checkpoint(id)));
  }
  touch_file(disk_, paths::commit_marker(id));
  return record;
}

std::vector<CheckpointId> Archive::Access::plan(const Retention& retention) {
  auto& entries = archive_.history_.entries;
  // Retention relies on the newest healthy checkpoint, so make sure that nobody has deleted it by hand.
  const auto fallback = std::find_if(entries.rbegin(), entries.rend(),
                                     [](const auto& item) { return item.second.record.healthy; });
  if (fallback != entries.rend() && !disk_.exists(paths::record(fallback->first))) archive_.reload();
  const auto all_marks = read_all_marks(disk_);
  const auto damaged = damaged_packs(disk_);
  const Troubles troubles = read_troubles(disk_);
  archive_.ledger_.set_standings(troubles);
  if (damaged.empty()) return archive_.ledger_.plan(retention, all_marks);
  set_standings(entries, troubles);
  for (auto& [id, entry] : entries) entry.marks.pinned = false;
  for (const auto& [id, marks] : all_marks) {
    if (const auto found = entries.find(id); found != entries.end()) found->second.marks = marks;
  }
  // A checkpoint known to be damaged must not take the place of a whole one. It is removed once all older
  // ones have been.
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

// Clears what is left of a checkpoint that is not in the history. False when it is committed, or may yet be.
bool Archive::Access::end_unfinished(const CheckpointId& id) {
  if (!disk_.exists(paths::checkpoint(id))) return true;
  const bool removed = disk_.exists(paths::tombstone(id));
  if (!removed && disk_.exists(paths::commit_marker(id))) return false;
  const auto attempt = Attempt::read(disk_, id.attempt);
  if (removed || (attempt && attempt->world_size == 1)) {
    if (disk_.exists(paths::record(id)) && !is_given_up(disk_, id)) return false;
    disk_.remove(paths::record(id));
    clear_checkpoint(disk_, id, paths::tombstone(id));
    return true;
  }
  // Other ranks write without the lock, until a later attempt has a checkpoint.
  const auto& entries = archive_.history_.entries;
  const bool outranked = !entries.empty() && id.attempt < entries.rbegin()->first.attempt;
  try {
    return (!archive_.job_is_live_ || outranked || is_given_up(disk_, id)) && give_up(disk_, id);
  } catch (const SystemError& error) {
    if (!is_out_of_space(error)) throw;
    archive_.look_for_leftovers_ = true;
    return false;  // giving it up needs room, which removing the others makes
  }
}

std::set<CheckpointId> Archive::Access::parents_in_use() {
  std::set<CheckpointId> parents;
  for (const CheckpointId& child : std::vector(archive_.history_.unfinished)) {
    if (!disk_.exists(paths::assignment(child)) || end_unfinished(child)) continue;
    const auto assignment = Assignment::read(disk_, child);
    if (assignment && assignment->parent) parents.insert(*assignment->parent);
  }
  return parents;
}

std::vector<CheckpointId> Archive::Access::remove(const std::vector<CheckpointId>& ids) {
  if (ids.empty()) return {};
  const auto pin_lock = lock_on_all_nodes(disk_, paths::kPinLock, kPinLockTimeout_s);
  const std::uint64_t note = std::exchange(archive_.note_, 0);
  sync_unconfirmed(disk_, archive_.history_.entries);
  const auto parents = parents_in_use();
  std::vector<CheckpointId> taken;
  for (const CheckpointId& id : ids) {
    if (read_marks(disk_, id).pinned || parents.contains(id)) continue;
    lock_->confirm();
    pin_lock->confirm();
    if (disk_.exists(paths::record(id))) {
      disk_.rename(paths::record(id), paths::tombstone(id));
    } else if (disk_.exists(paths::checkpoint(id))) {
      touch_file(disk_, paths::tombstone(id));
    }
    taken.push_back(id);
    archive_.removed_.push_back(id);
    if (archive_.history_.damaged.erase(id) > 0) archive_.look_for_leftovers_ = true;
    archive_.ledger_.erase(id);
    const auto node = archive_.history_.entries.extract(id);
    if (node.empty()) continue;
    for (const auto& [name, size] : node.mapped().record.packs) {
      if (!archive_.ledger_.needs(name)) archive_.unused_packs_.push_back(name);
    }
  }
  archive_.note_ = note;
  return taken;
}

void Archive::Access::sweep(Pacer& pacer) {
  const std::uint64_t note = std::exchange(archive_.note_, 0);
  auto directories = std::exchange(archive_.removed_, {});
  auto packs = std::exchange(archive_.unused_packs_, {});
  // Only a real lock proves that an unfinished checkpoint is not being written right now.
  if (lock_->enforced() && std::exchange(archive_.look_for_leftovers_, false)) {
    for (const CheckpointId& id : std::exchange(archive_.history_.unfinished, {})) directories.push_back(id);
    packs = disk_.list(paths::kPacks);
  }
  for (const CheckpointId& id : directories) {
    lock_->confirm();
    if (!end_unfinished(id)) archive_.history_.unfinished.push_back(id);
    pacer.on_progress();
  }
  // A checkpoint whose record is unreadable may need any pack that is not newer than itself.
  const auto& damaged = archive_.history_.damaged;
  for (const std::string& name : packs) {
    const auto owner = pack_owner(name);
    if (!owner || archive_.ledger_.needs(name) || damaged.lower_bound(*owner) != damaged.end()) continue;
    // Its checkpoint may be under way, or missing from a listing that lags.
    if (!archive_.history_.entries.contains(*owner) && !end_unfinished(*owner)) continue;
    lock_->confirm();
    disk_.remove(paths::pack(name));
    disk_.remove(cat(paths::kDamaged, '/', name));
    pacer.on_progress();
  }
  archive_.note_ = note;
}

}  // namespace ckptd
