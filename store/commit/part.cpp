#include "store/commit/part.hpp"

#include "store/chunks/chunk_reader.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

WrittenPart write_packs(Disk& disk, const ChunkSource& source, const ParentCheckpoint* checkpoint,
                        const HashSet& borrowed, const WriteOptions& options, Pacer& pacer) {
  const Record* record = checkpoint != nullptr ? &checkpoint->record() : nullptr;
  std::optional<Parent> parent;
  std::uint64_t expected_bytes = source.description().raw_bytes();
  try {
    if (record != nullptr && options.differential && source.header().rank < record->manifests.size()) {
      parent.emplace(disk, *checkpoint, source.header().rank);
      const std::uint64_t before = record->written_bytes / record->manifests.size();
      expected_bytes = std::min(expected_bytes, before + before / 2);
    }
  } catch (const CorruptCheckpoint&) {
    parent.reset();  // the part can do without
  }
  if (!parent && !borrowed.empty()) expected_bytes /= source.header().world_size;
  const bool preallocate = options.preallocate && expected_bytes > kChunkBytes;
  auto packs = std::make_unique<NewPacks>(disk, source.header(), options.max_file_bytes,
                                          preallocate ? expected_bytes : 0);
  Manifest manifest =
      write_chunks(disk, source, parent ? &*parent : nullptr, borrowed, *packs, options, pacer);
  parent.reset();
  disk.sync_directory(paths::kPacks);
  if (options.validate != Validation::off) {
    for (const Pack& pack : manifest.packs) check_pack_size(disk, pack.name, pack.size_bytes);
  }
  if (options.validate == Validation::full) {
    read_chunks(disk, manifest,
                {.wanted = [&](std::size_t chunk,
                               const ChunkPlace&) { return !manifest.chunks[chunk].is_borrowed(); },
                 .poll = [&pacer] { pacer.on_progress(); }});
  }
  return {std::move(manifest), std::move(packs)};
}

bool is_own_file(const std::string& name) {
  return is_temporary_name(name) ||
         (name.starts_with("rank-") && (name.ends_with(".manifest") || name.ends_with(".offer")));
}

}  // namespace

WrittenPart write_part(Disk& disk, const ChunkSource& source, const Terms& terms,
                       const ParentCheckpoint* parent, const HashSet& borrowed, const WriteOptions& options,
                       Pacer& pacer) {
  WrittenPart part;
  try {
    part = write_packs(disk, source, parent, borrowed, options, pacer);
  } catch (const DamagedPack& damage) {
    if (pack_owner(damage.pack()) == source.header().id) throw;
    mark_damaged(disk, damage.pack());
    part = write_packs(disk, source, nullptr, borrowed, options, pacer);
  }
  Manifest& manifest = part.manifest;
  manifest.terms = terms;
  manifest.validated = options.validate != Validation::off;
  manifest.healthy = is_healthy(disk, manifest.header, manifest.description,
                                parent != nullptr ? &parent->record() : nullptr, manifest.nonfinite_arrays);
  return part;
}

void check_pack_size(Disk& disk, const std::string& name, std::uint64_t size_bytes) {
  if (disk.size_of(paths::pack(name)) == size_bytes) return;
  throw DamagedPack(name, cat(disk.label(paths::pack(name)), " does not have the size that was written"));
}

void raise_terms(Disk& disk, Entry& entry, const Terms& terms) {
  const CheckpointId& id = entry.record.id;
  entry.marks = read_marks(disk, id);
  if (is_regular(terms.cause) && entry.temporary()) set_mark(disk, id, kRegularMark, true);
  if (terms.protect && !entry.protect()) set_mark(disk, id, kProtectMark, true);
  entry.marks = read_marks(disk, id);
}

void clear_checkpoint(Disk& disk, const CheckpointId& id, const std::string& last) {
  const std::string directory = paths::checkpoint(id);
  for (const char* mark : {kRegularMark, kProtectMark}) set_mark(disk, id, mark, false);
  try {
    disk.sync_directory(directory);
    for (const std::string& path : {paths::commit_marker(id), paths::assignment(id), paths::shared(id)})
      disk.remove(path);
    for (const std::string& name : disk.list(directory)) {
      if (is_own_file(name)) disk.remove(cat(directory, '/', name));
    }
    disk.sync_directory(directory);
  } catch (const SystemError& error) {
    if (error.number() == ENOENT) return;  // it is gone already
    throw;
  }
  disk.remove(last);
  disk.remove_directory(directory);
}

}  // namespace ckptd
