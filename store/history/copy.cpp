#include "store/history/copy.hpp"

#include <algorithm>

#include "store/commit/record_builder.hpp"
#include "store/disk/view.hpp"
#include "store/format/files.hpp"
#include "store/format/shares.hpp"

namespace ckptd {
namespace {

Manifest held_manifest(const std::string& bytes) { return Manifest::parse(bytes, "a manifest"); }

}  // namespace

CheckpointRemoved::CheckpointRemoved(const CheckpointId& id)
    : Error(ErrorCode::not_found,
            cat("checkpoint ", id.name(),
                " was removed before it could be copied. Pin one first, with `ckpt pin`")) {}

CheckpointCopy::CheckpointCopy(const std::vector<std::shared_ptr<Disk>>& sources,
                               const std::set<CheckpointId>& ids, std::size_t most_open_packs)
    : sources_(sources.begin(), sources.end()), packs_left_(most_open_packs) {
  for (const CheckpointId& id : ids) find_original(id);
  for (auto& [id, original] : originals_) read_manifests(id, original);
}

void CheckpointCopy::find_original(const CheckpointId& id) {
  Original& original = originals_[id];
  auto& records = original.records;
  for (std::size_t source = 0; source < sources_.size(); ++source) {
    Disk& disk = sources_[source].disk();
    try {
      auto record = read_record(disk, id);
      if (!record) continue;
      for (const auto& [name, size_bytes] : record->packs) {
        if (packs_left_ > 0 && sources_[source].hold(name)) --packs_left_;
      }
      if (records.empty() || record->ranks().first() == 0) original.entry.record = *record;
      original.entry.marks.add(read_marks(disk, id));
      records.emplace_back(source, std::move(*record));
    } catch (const CorruptCheckpoint& error) {
      note_damage(id, source, error);
      continue;
    }
    const Record& first = records.front().second;
    if (records.back().second.nonce != first.nonce ||
        records.back().second.size_of_job() != first.size_of_job()) {
      fail(ErrorCode::invalid_argument, "different jobs saved checkpoint ", id.name(), " in ",
           in_quotes(sources_[records.front().first].disk().root()), " and in ", in_quotes(disk.root()),
           ". Copy from only one of them");
    }
  }
}

void CheckpointCopy::read_manifests(const CheckpointId& id, Original& original) {
  if (original.records.empty()) give_up_on(id);
  const std::uint32_t size = original.entry.record.size_of_job();
  original.parts.resize(size);
  RankSet listed;
  for (const auto& [source, record] : std::exchange(original.records, {})) {
    const StoredParts stored(folder_of(sources_[source].disk(), ""), record);
    listed.add(stored.ranks());
    for (const std::uint32_t rank : stored.ranks().list()) {
      try {
        original.parts[rank].push_back({source, stored.read(rank).serialize()});
      } catch (const CorruptCheckpoint& error) {
        note_damage(id, source, error);
      }
    }
  }
  if (!listed.covers(size) && !first_faults_.contains(id)) {
    fail(ErrorCode::not_found, "these directories lack the parts of ", listed.missing(size).describe(),
         " of checkpoint ", id.name(), ". Name those of the other nodes too");
  }
  if (std::ranges::any_of(original.parts, &std::vector<HeldManifest>::empty)) give_up_on(id);
}

void CheckpointCopy::note_damage(const CheckpointId& id, std::size_t source, const CorruptCheckpoint& error) {
  Disk& disk = sources_[source].disk();
  const bool is_removed = !disk.exists(paths::record(id)) &&
                          (disk.exists(paths::tombstone(id)) || !disk.exists(paths::commit_marker(id)));
  if (is_removed) return;
  if (std::ranges::count(faults_, error.what()) == 0) faults_.emplace_back(error.what());
  first_faults_.try_emplace(id, error.what());
}

void CheckpointCopy::give_up_on(const CheckpointId& id) {
  const auto fault = first_faults_.find(id);
  if (fault == first_faults_.end()) throw CheckpointRemoved(id);
  fail(ErrorCode::corrupt, "checkpoint ", id.name(), " is damaged: ", fault->second,
       ". `ckpt verify` says which checkpoints are whole");
}

std::vector<Record> CheckpointCopy::records() const {
  std::vector<Record> found;
  found.reserve(originals_.size());
  for (const auto& [id, original] : originals_) found.push_back(original.entry.record);
  return found;
}

std::vector<Record> CheckpointCopy::write(Disk& to, const OnProgress& on_progress) {
  std::uint64_t total_bytes = 0;
  ChunkCopier copier(to, [&](std::uint64_t more) { on_progress(done_bytes_ += more, total_bytes); });
  for (const auto& [id, original] : originals_) {
    for (const auto& copies : original.parts) {
      const Manifest manifest = held_manifest(copies.front().bytes);
      copier.expect(manifest);
      total_bytes += manifest.description.raw_bytes();
    }
  }
  std::vector<Record> written;
  written.reserve(originals_.size());
  for (const auto& [id, original] : originals_) written.push_back(commit(original, to, copier));
  return written;
}

Manifest CheckpointCopy::copy_part(const CheckpointId& id, const std::vector<HeldManifest>& copies,
                                   ChunkCopier& copier) {
  const std::size_t mark = copier.mark();
  const std::uint64_t before_bytes = done_bytes_;
  for (const auto& [source, bytes] : copies) {
    try {
      Manifest manifest = held_manifest(bytes);
      copier.copy(sources_[source], manifest);
      return manifest;
    } catch (const DamagedPack& damage) {
      note_damage(id, source, damage);
      copier.roll_back(mark);
      done_bytes_ = before_bytes;
    }
  }
  give_up_on(id);
}

Record CheckpointCopy::commit(const Original& original, Disk& to, ChunkCopier& copier) {
  const Entry& entry = original.entry;
  const CheckpointId& id = entry.record.id;
  const bool is_joint = original.parts.size() > 1;
  to.make_directory(paths::checkpoint(id));
  to.sync_directory(paths::kCheckpoints);
  Record record;
  RecordBuilder builder({});
  std::uint64_t written_bytes = 0;
  for (const auto& copies : original.parts) {
    const Manifest manifest = copy_part(id, copies, copier);
    to.sync_directory(paths::kPacks);
    const std::string bytes = manifest.serialize();
    replace_file(to, paths::manifest(id, manifest.header.rank), bytes);
    written_bytes += bytes.size();
    if (is_joint) {
      builder.add(manifest, bytes);
    } else {
      record = record_of_part(manifest, bytes);
    }
  }
  if (is_joint) {
    std::string shared;
    std::tie(record, shared) = builder.finish();
    replace_file(to, paths::shared(id), shared);
    // Here several ranks' manifests may name one new pack, which the builder would count for each.
    for (const auto& [name, size_bytes] : record.packs)
      written_bytes += pack_owner(name) == id ? size_bytes : 0;
    record.written_bytes = written_bytes + shared.size();
  }
  // Someone has asked for it now, so retention must not take it for a temporary one.
  set_mark(to, id, kRegularMark, record.temporary);
  set_mark(to, id, kProtectMark, entry.marks.protect);
  set_mark(to, id, kPinMark, entry.marks.pinned);
  replace_file(to, paths::record(id), record.serialize());
  touch_file(to, paths::commit_marker(id));
  return record;
}

}  // namespace ckptd
