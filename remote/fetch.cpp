#include "remote/fetch.hpp"

#include <algorithm>

#include "remote/staging.hpp"
#include "store/format/files.hpp"
#include "store/history/archive.hpp"
#include "store/history/install.hpp"

namespace ckptd::remote {
namespace {

using Names = std::set<std::string>;

// A file fails its checksum, and may be one that an earlier fetch left half done.
struct DoubtfulLeftover {};

class Fetcher {
 public:
  Fetcher(Context& context, const Survey& survey)
      : context_(context),
        disk_(*context.disk),
        survey_(survey),
        lock_(context.lock(paths::kFetchLock)),
        has_leftovers_(disk_.exists(paths::kIncoming)),
        staging_(disk_, context.rclone, paths::kIncoming, true) {}

  // What has arrived stays for the next try, unless it is of no use.
  template <class Work>
  auto run(Work work) {
    try {
      auto result = work(*this);
      staging_.clear();
      return result;
    } catch (const DoubtfulLeftover&) {
      staging_.clear();
      throw;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::corrupt || error.code() == ErrorCode::not_found) staging_.clear();
      throw;
    }
  }

  Fetched fetch(const CheckpointId& id) {
    const Record record = find_record(id);
    Names missing;
    for (const auto& [name, size_bytes] : record.packs) {
      if (disk_.size_of(paths::pack(name)) != size_bytes) missing.insert(name);
    }
    download_packs(record, missing);
    // Damage in a base hides any in its difference, so the chunks of a replaced pack are read again.
    Names replaced;
    for (auto damage = find_damage_in(record, nullptr); !damage.empty();) {
      Names names;
      for (const auto& [name, fault] : damage) {
        if (staging_.files().contains(paths::pack(name))) refuse_rotten(id, paths::pack(name));
        names.insert(name);
      }
      download_packs(record, names);
      damage = find_damage_in(record, &names);
      replaced.merge(names);
    }
    for (const std::string& name : unfit_among(replaced)) {
      fail(ErrorCode::corrupt, in_quotes(paths::pack(name)), " on ", context_.rclone.label(),
           " is damaged where another checkpoint needs it");
    }

    fetched_.files = staging_.files().size();
    for (const std::string& path : staging_.files()) fetched_.bytes += staging_.size_of(path).value_or(0);
    if (fetched_.files > 0)
      with_write_lock([&] { install_checkpoint(disk_, staging_, {record, marks_}, beat_); });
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
    if (!usable.empty()) with_write_lock([this] { install_packs(disk_, staging_, beat_); });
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
    Paths files = entry.record.manifest_paths();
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
        for (const auto& [name, fault] : find_damage_in(entry.record, &packs)) {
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
    if (has_leftovers_) throw DoubtfulLeftover();
    if (survey_.catalog.holds(id)) set_note(disk_, id.name(), kDamagedNote, true);
    fail(ErrorCode::corrupt, in_quotes(path), " on ", context_.rclone.label(), " fails its checksum");
  }

  // Keeps a sweep from taking the new packs for leftovers, and tells the run's writer that its view is stale.
  void with_write_lock(const std::function<void()>& work) {
    Archive archive(context_.disk, true);
    const auto access = archive.lock(kLongestWrite_s, [this] { context_.monitor.beat(false); });
    work();
  }

  std::map<std::string, std::string> find_damage_in(const Record& record, const Names* packs) {
    DamageSearch search{.on_progress = beat_};
    if (packs != nullptr)
      search.wanted = [packs](const std::string& pack, std::uint64_t) { return packs->contains(pack); };
    return find_damage(staging_, record, search);
  }

  static constexpr double kLongestWrite_s = 1800;

  Context& context_;
  Disk& disk_;
  const Survey& survey_;
  HeartbeatLock lock_;
  bool has_leftovers_;
  Staging staging_;
  std::function<void()> beat_ = [this] { context_.monitor.beat(true); };
  Fetched fetched_;
  Marks marks_;
};

}  // namespace

Fetched fetch(Context& context, const Survey& survey, const CheckpointId& id) {
  for (int tries = 0; tries < 2; ++tries) {
    try {
      return Fetcher(context, survey).run([&id](Fetcher& fetcher) { return fetcher.fetch(id); });
    } catch (const DoubtfulLeftover&) {
      continue;
    }
  }
  fail(ErrorCode::io, "cannot clear ", context.disk->label(paths::kIncoming));
}

std::set<std::string> mend(Context& context, const Survey& survey, const std::set<std::string>& packs) {
  return Fetcher(context, survey).run([&packs](Fetcher& fetcher) { return fetcher.mend(packs); });
}

}  // namespace ckptd::remote
