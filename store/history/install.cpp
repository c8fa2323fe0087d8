#include "store/history/install.hpp"

#include <algorithm>

#include "common/os/mutex.hpp"
#include "store/chunks/chunk_reader.hpp"
#include "store/commit/joint.hpp"
#include "store/commit/part.hpp"
#include "store/format/files.hpp"

namespace ckptd {

std::map<std::string, std::string> find_damage(Disk& disk, const Record& record, const DamageSearch& search) {
  Mutex mutex;  // guards `damage` while chunks are read
  std::map<std::string, std::string> damage;
  for (const auto& [name, size_bytes] : record.packs) {
    if (search.ranks.empty() && disk.size_of(paths::pack(name)) != size_bytes)
      damage[name] = disk.label(paths::pack(name)) + " does not have the size that was written";
  }
  // Ranks share their replicas.
  std::set<std::pair<std::string_view, std::uint64_t>> seen;
  const ManifestReader manifests(disk, record);
  for (std::uint32_t rank = 0; rank < record.manifests.size(); ++rank) {
    if (!search.ranks.empty() && !std::ranges::binary_search(search.ranks, rank)) continue;
    const Manifest manifest = manifests.read(rank);
    const auto is_wanted = [&](std::size_t index, const ChunkPlace&) {
      const Chunk& chunk = manifest.chunks[index];
      bool any = !search.wanted;
      if (search.wanted)
        for_each_piece(chunk, [&](const Piece& piece) {
          any = search.wanted(manifest.packs[piece.pack].name, piece.offset) || any;
        });
      const auto pack = record.packs.find(manifest.packs[chunk.piece.pack].name);
      return any && (pack == record.packs.end() || seen.emplace(pack->first, chunk.piece.offset).second);
    };
    read_chunks(disk, manifest,
                {.threads = 2,
                 .wanted = is_wanted,
                 .on_damage =
                     [&](std::size_t, const ChunkPlace&, const DamagedPack& fault) {
                       const Lock lock(mutex);
                       damage.try_emplace(fault.pack(), fault.what());
                     },
                 .poll = search.on_progress});
  }
  return damage;
}

void install_packs(Disk& disk, StagedDisk& staged, const std::function<void()>& on_progress) {
  disk.make_directory(paths::kPacks);
  std::vector<std::string> installed;
  for (const std::string& path : std::set(staged.files())) {
    if (directory_of(path) != paths::kPacks) continue;
    staged.install(path);
    installed.push_back(path.substr(path.rfind('/') + 1));
    on_progress();
  }
  disk.sync_directory(paths::kPacks);
  for (const std::string& name : installed) disk.remove(cat(paths::kDamaged, '/', name));
}

void install_checkpoint(Disk& disk, StagedDisk& staged, const Entry& entry,
                        const std::function<void()>& on_progress) {
  const auto& [record, marks, standing] = entry;
  const CheckpointId& id = record.id;
  install_packs(disk, staged, on_progress);
  if (!staged.files().contains(paths::record(id))) return;
  for (const auto& [name, size_bytes] : record.packs) {
    if (disk.size_of(paths::pack(name)) != size_bytes)
      fail(ErrorCode::not_found, "retention removed ", disk.label(paths::pack(name)), " during the fetch");
  }
  if (disk.exists(paths::tombstone(id))) clear_checkpoint(disk, id, paths::tombstone(id));
  // This directory may have given the step up while another node committed it. The mark would have the
  // checkpoint cleared away.
  if (give_up(disk, id)) {
    disk.remove(paths::given_up(id));
    disk.sync_directory(paths::attempt(id.attempt));
  }
  if (marks.regular) set_mark(disk, id, kRegularMark, true);
  if (marks.protect) set_mark(disk, id, kProtectMark, true);
  note_recent(disk, id);
  disk.make_directory(paths::kCheckpoints);
  disk.make_directory(paths::checkpoint(id));
  disk.sync_directory(".");
  disk.sync_directory(paths::kCheckpoints);
  for (const std::string& path : record.manifest_paths()) staged.install(path);
  disk.sync_directory(paths::checkpoint(id));
  staged.install(paths::record(id));
  disk.sync_directory(paths::checkpoint(id));
  touch_file(disk, paths::commit_marker(id));
}

}  // namespace ckptd
