#include "store/history/copy.hpp"

#include "store/commit/record_builder.hpp"
#include "store/format/files.hpp"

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
  for (const CheckpointId& id : ids) find_originals(id);
  for (auto& [id, originals] : originals_) read_manifests(id, originals);
}

void CheckpointCopy::find_originals(const CheckpointId& id) {
  std::vector<Original>& originals = originals_[id];
  for (std::size_t source = 0; source < sources_.size(); ++source) {
    Disk& disk = sources_[source].disk();
    try {
      auto record = read_record(disk, id);
      if (!record) continue;
      for (const auto& [name, size_bytes] : record->packs) {
        if (packs_left_ > 0 && sources_[source].hold(name)) --packs_left_;
      }
      originals.push_back({source, {std::move(*record), read_marks(disk, id)}});
    } catch (const CorruptCheckpoint& error) {
      note_damage(id, source, error);
      continue;
    }
    if (originals.back().entry.record.nonce != originals.front().entry.record.nonce) {
      fail(ErrorCode::invalid_argument, "different jobs saved checkpoint ", id.name(), " in ",
           in_quotes(sources_[originals.front().source].disk().root()), " and in ", in_quotes(disk.root()),
           ". Copy from only one of them");
    }
  }
}

void CheckpointCopy::read_manifests(const CheckpointId& id, std::vector<Original>& originals) {
  for (Original& original : std::exchange(originals, {})) {
    try {
      const Record& record = original.entry.record;
      const ManifestReader reader(sources_[original.source].disk(), record);
      for (std::uint32_t rank = 0; rank < record.manifests.size(); ++rank)
        original.manifests.push_back(reader.read(rank).serialize());
      originals.push_back(std::move(original));
    } catch (const CorruptCheckpoint& error) {
      note_damage(id, original.source, error);
    }
  }
  if (originals.empty()) give_up_on(id);
}

void CheckpointCopy::note_damage(const CheckpointId& id, std::size_t source, const CorruptCheckpoint& error) {
  Disk& disk = sources_[source].disk();
  const bool is_removed = !disk.exists(paths::record(id)) &&
                          (disk.exists(paths::tombstone(id)) || !disk.exists(paths::commit_marker(id)));
  if (is_removed) return;
  faults_.emplace_back(error.what());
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
  for (const auto& [id, originals] : originals_) found.push_back(originals.front().entry.record);
  return found;
}

std::vector<Record> CheckpointCopy::write(Disk& to, const OnProgress& on_progress) {
  std::uint64_t done_bytes = 0;
  std::uint64_t total_bytes = 0;
  ChunkCopier copier(to, [&](std::uint64_t more) { on_progress(done_bytes += more, total_bytes); });
  for (const auto& [id, originals] : originals_) {
    for (const std::string& bytes : originals.front().manifests) {
      const Manifest manifest = held_manifest(bytes);
      copier.expect(manifest);
      total_bytes += manifest.description.raw_bytes();
    }
  }
  const auto from_any = [&](const CheckpointId& id, const std::vector<Original>& originals) {
    const std::size_t mark = copier.mark();
    const std::uint64_t before_bytes = done_bytes;
    for (const Original& original : originals) {
      try {
        return commit(original, to, copier);
      } catch (const DamagedPack& damage) {
        note_damage(id, original.source, damage);
        copier.roll_back(mark);
        done_bytes = before_bytes;
      }
    }
    give_up_on(id);
  };
  std::vector<Record> written;
  written.reserve(originals_.size());
  for (const auto& [id, originals] : originals_) written.push_back(from_any(id, originals));
  return written;
}

Record CheckpointCopy::commit(const Original& original, Disk& to, ChunkCopier& copier) {
  const Entry& entry = original.entry;
  const CheckpointId& id = entry.record.id;
  const bool is_joint = original.manifests.size() > 1;
  to.make_directory(paths::checkpoint(id));
  to.sync_directory(paths::kCheckpoints);
  Record record;
  RecordBuilder builder({});
  std::uint64_t written_bytes = 0;
  for (const std::string& held : original.manifests) {
    Manifest manifest = held_manifest(held);
    copier.copy(sources_[original.source], manifest);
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
