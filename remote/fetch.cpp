#include "remote/fetch.hpp"

#include <algorithm>

#include "common/os/mutex.hpp"
#include "remote/staging.hpp"
#include "store/chunks/chunk_reader.hpp"
#include "store/commit/part.hpp"
#include "store/format/files.hpp"
#include "store/history/archive.hpp"

namespace ckptd::remote {
namespace {

using Names = std::set<std::string>;

PieceFilter pieces_in(const Names& packs) {
  return [&packs](const std::string& pack, std::uint64_t) { return packs.contains(pack); };
}

class Fetcher {
 public:
  Fetcher(Context& context, const Survey& survey)
      : context_(context),
        disk_(*context.disk),
        survey_(survey),
        lock_(context.lock(paths::kFetchLock)),
        staging_(disk_, context.rclone, cat(paths::kRemote, "/incoming")) {}

  Fetched fetch(const CheckpointId& id) {
    const Record record = find_record(id);
    Names missing;
    for (const auto& [name, size_bytes] : record.packs) {
      if (disk_.size_of(paths::pack(name)) != size_bytes) missing.insert(name);
    }
    download_packs(record, missing);
    // Damage in a base hides any in its difference, so the chunks of a replaced pack are read again.
    Names replaced;
    for (auto damage = find_damage(staging_, record, context_.monitor, {}); !damage.empty();) {
      Names names;
      for (const auto& [name, fault] : damage) {
        if (staging_.files().contains(paths::pack(name))) refuse_rotten(id, paths::pack(name));
        names.insert(name);
      }
      download_packs(record, names);
      damage = find_damage(staging_, record, context_.monitor, pieces_in(names));
      replaced.merge(names);
    }
    for (const std::string& name : unfit_among(replaced)) {
      fail(ErrorCode::corrupt, in_quotes(paths::pack(name)), " on ", context_.rclone.label(),
           " is damaged where another checkpoint needs it");
    }

    fetched_.files = staging_.files().size();
    for (const std::string& path : staging_.files()) fetched_.bytes += staging_.size_of(path).value_or(0);
    if (fetched_.files > 0) with_write_lock([&] { install(record); });
    return fetched_;
  }

  Names mend(const Names& packs) {
    Names usable;
    for (const auto& [id, entry] : survey_.local.entries) {
      for (const auto& [name, size_bytes] : entry.record.packs) {
        if (packs.contains(name) && survey_.has(paths::pack(name), size_bytes)) usable.insert(name);
      }
    }
    Paths files;
    for (const std::string& name : usable) files.push_back(paths::pack(name));
    staging_.download(files);
    std::erase_if(usable,
                  [this](const std::string& name) { return !staging_.files().contains(paths::pack(name)); });
    for (const std::string& name : unfit_among(usable)) {
      staging_.discard(paths::pack(name));
      usable.erase(name);
    }
    if (!usable.empty()) with_write_lock([this] { install_packs(); });
    return usable;
  }

 private:
  static void check_manifests(Disk& disk, const Record& record) {
    const ManifestReader manifests(disk, record);
    for (std::uint32_t rank = 0; rank < record.manifests.size(); ++rank)
      static_cast<void>(manifests.read(rank));
  }

  Record find_record(const CheckpointId& id) {
    try {
      const auto record = read_record(disk_, id);
      fetched_.is_new = !record;
      if (record) check_manifests(disk_, *record);
      if (record) return *record;
    } catch (const CorruptCheckpoint&) {
      if (!survey_.catalog.holds(id)) fail(ErrorCode::corrupt, context_.rclone.label(), " has no copy of it");
    }
    if (!survey_.catalog.holds(id)) refuse_gone(id);
    // A checkpoint that lacks a pack on the remote can still be fetched if the directory has that pack.
    const auto& entries = survey_.broken.contains(id) ? survey_.broken : survey_.catalog.whole;
    if (!entries.contains(id)) throw CorruptCheckpoint(survey_.catalog.damaged.at(id));
    const Entry& entry = entries.at(id);
    marks_ = entry.marks;
    Paths files = manifests_of(entry.record);
    files.push_back(paths::record(id));
    for (const std::string& path : files) {
      if (!survey_.files.contains(path)) throw CorruptCheckpoint(survey_.catalog.damaged.at(id));
    }
    if (!staging_.download(files)) refuse_gone(id);
    try {
      const auto record = read_record(staging_, id);
      if (!record) fail(ErrorCode::corrupt, "it was given up");
      check_manifests(staging_, *record);
      return *record;
    } catch (const CorruptCheckpoint&) {
      refuse_rotten(id, paths::checkpoint(id));
    }
  }

  void download_packs(const Record& record, const Names& names) {
    Paths files;
    for (const std::string& name : names) {
      const std::string& path = files.emplace_back(paths::pack(name));
      const auto size = record.packs.find(name);
      if (size == record.packs.end() || !survey_.has(path, size->second))
        fail(ErrorCode::corrupt, context_.rclone.label(), " has no whole copy of ", in_quotes(path));
    }
    if (!staging_.download(files)) refuse_gone(record.id);
  }

  // A copy that mends one checkpoint must not harm another.
  Names unfit_among(const Names& packs) {
    Names corrupt;
    for (const auto& [id, entry] : survey_.local.entries) {
      const auto& needed = entry.record.packs;
      if (std::ranges::none_of(packs, [&needed](const std::string& name) { return needed.contains(name); }))
        continue;
      try {
        for (const auto& [name, fault] :
             find_damage(staging_, entry.record, context_.monitor, pieces_in(packs))) {
          if (packs.contains(name)) corrupt.insert(name);
        }
      } catch (const CorruptCheckpoint&) {
        continue;  // it is gone, or no pack can help it
      }
    }
    return corrupt;
  }

  [[noreturn]] void refuse_gone(const CheckpointId& id) const {
    fail(ErrorCode::not_found, context_.rclone.label(), " no longer has checkpoint ", id.name());
  }

  [[noreturn]] void refuse_rotten(const CheckpointId& id, const std::string& path) {
    if (survey_.catalog.holds(id)) set_note(disk_, id.name(), kDamagedNote, true);
    fail(ErrorCode::corrupt, in_quotes(path), " on ", context_.rclone.label(), " fails its checksum");
  }

  // Keeps a sweep from taking the new packs for leftovers, and tells the run's writer that its view is stale.
  void with_write_lock(const std::function<void()>& work) {
    Archive archive(context_.disk, true);
    const auto access = archive.lock(kLongestWrite_s, [this] { context_.monitor.beat(false); });
    work();
  }

  void install_packs() {
    disk_.make_directory(paths::kPacks);
    Names installed;
    for (const std::string& path : Names(staging_.files())) {
      if (pack_at(path).empty()) continue;
      staging_.install(path);
      installed.insert(pack_at(path));
      context_.monitor.beat(true);
    }
    disk_.sync_directory(paths::kPacks);
    for (const std::string& name : installed) disk_.remove(cat(paths::kDamaged, '/', name));
  }

  void install(const Record& record) {
    const CheckpointId& id = record.id;
    install_packs();
    if (!staging_.files().contains(paths::record(id))) return;
    for (const auto& [name, size_bytes] : record.packs) {
      if (disk_.size_of(paths::pack(name)) != size_bytes)
        fail(ErrorCode::not_found, "retention removed ", disk_.label(paths::pack(name)), " during the fetch");
    }
    if (disk_.exists(paths::tombstone(id))) clear_checkpoint(disk_, id, paths::tombstone(id));
    if (marks_.regular) set_mark(disk_, id, kRegularMark, true);
    if (marks_.protect) set_mark(disk_, id, kProtectMark, true);
    note_recent(disk_, id);
    disk_.make_directory(paths::kCheckpoints);
    disk_.make_directory(paths::checkpoint(id));
    disk_.sync_directory(".");
    disk_.sync_directory(paths::kCheckpoints);
    for (const std::string& path : manifests_of(record)) staging_.install(path);
    disk_.sync_directory(paths::checkpoint(id));
    staging_.install(paths::record(id));
    disk_.sync_directory(paths::checkpoint(id));
    touch_file(disk_, paths::commit_marker(id));
  }

  static constexpr double kLongestWrite_s = 1800;

  Context& context_;
  Disk& disk_;
  const Survey& survey_;
  HeartbeatLock lock_;
  Staging staging_;
  Fetched fetched_;
  Marks marks_;
};

}  // namespace

Fetched fetch(Context& context, const Survey& survey, const CheckpointId& id) {
  return Fetcher(context, survey).fetch(id);
}

std::set<std::string> mend(Context& context, const Survey& survey, const std::set<std::string>& packs) {
  return Fetcher(context, survey).mend(packs);
}

std::map<std::string, std::string> find_damage(Disk& disk, const Record& record, Monitor& monitor,
                                               const PieceFilter& wanted) {
  Mutex mutex;  // guards `damage` while chunks are read
  std::map<std::string, std::string> damage;
  for (const auto& [name, size_bytes] : record.packs) {
    if (disk.size_of(paths::pack(name)) != size_bytes)
      damage[name] = disk.label(paths::pack(name)) + " does not have the size that was written";
  }
  // Ranks share their replicas.
  std::set<std::pair<std::string_view, std::uint64_t>> seen;
  const ManifestReader manifests(disk, record);
  for (std::uint32_t rank = 0; rank < record.manifests.size(); ++rank) {
    const Manifest manifest = manifests.read(rank);
    const auto is_wanted = [&](std::size_t index, const ChunkPlace&) {
      const Chunk& chunk = manifest.chunks[index];
      bool any = !wanted;
      if (wanted)
        for_each_piece(chunk, [&](const Piece& piece) {
          any = wanted(manifest.packs[piece.pack].name, piece.offset) || any;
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
                 .poll = [&monitor] { monitor.beat(true); }});
  }
  return damage;
}

}  // namespace ckptd::remote
