#include "store/format/catalog.hpp"

#include "store/format/files.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {
namespace {

constexpr std::string_view kCatalogMagic = "ckptdcat";

struct StoredCatalog {
  struct Whole {
    std::string record;
    std::uint64_t record_bytes = 0;
    Marks marks;
    CKPTD_FIELDS(record, record_bytes, marks.pinned, marks.regular, marks.protect)
  };
  struct Damaged {
    CheckpointId id;
    std::string fault;
    CKPTD_FIELDS(id, fault)
  };
  std::string url;
  std::string run_id;
  Retention kept;
  std::uint64_t max_backlog = 0;
  std::string run_file;
  std::vector<Whole> whole;
  std::vector<Damaged> damaged;
  CKPTD_FIELDS(url, run_id, kept.keep_last, kept.keep_every, kept.keep_best, kept.keep_protected,
               kept.max_bytes, kept.ranking.metric, kept.ranking.maximize, max_backlog, run_file, whole,
               damaged)
};

}  // namespace

Catalog Catalog::parse(std::string_view bytes, std::string_view label) {
  const auto stored = unseal<StoredCatalog>(kCatalogMagic, bytes, label);
  Catalog catalog{stored.url, stored.run_id, stored.kept, stored.max_backlog, stored.run_file};
  for (const auto& [text, size_bytes, marks] : stored.whole) {
    Entry entry{Record::parse(text, label), marks};
    const CheckpointId id = entry.record.id;
    catalog.whole[id] = std::move(entry);
    catalog.record_bytes[id] = size_bytes;
  }
  for (const auto& [id, fault] : stored.damaged) catalog.damaged[id] = fault;
  return catalog;
}

std::string Catalog::serialize() const {
  StoredCatalog stored{url, run_id, retention, max_backlog, run_file};
  for (const auto& [id, entry] : whole)
    stored.whole.push_back({entry.record.serialize(), record_bytes.at(id), entry.marks});
  for (const auto& [id, fault] : damaged) stored.damaged.push_back({id, fault});
  return within_limit(seal(kCatalogMagic, stored), limits::kCatalogBytes,
                      cat("the list of the remote's ", whole.size(), " checkpoints"),
                      "Delete old ones there, or choose another run_id");
}

std::optional<Catalog> Catalog::read_as_listed(Disk& disk) {
  try {
    const auto bytes = read_file(disk, paths::kCatalog, limits::kCatalogBytes);
    if (!bytes) return std::nullopt;
    return parse(*bytes, disk.label(paths::kCatalog));
  } catch (const CorruptCheckpoint&) {
    return std::nullopt;  // the next listing makes it anew
  }
}

std::optional<Catalog> Catalog::read(Disk& disk) {
  auto catalog = read_as_listed(disk);
  if (catalog) catalog->apply_local_notes(disk);
  return catalog;
}

void Catalog::write(Disk& disk) const {
  const std::string bytes = serialize();
  if (disk.size_of(paths::kCatalog) != bytes.size() ||
      read_file(disk, paths::kCatalog, limits::kCatalogBytes) != bytes) {
    replace_file(disk, paths::kCatalog, bytes);
  }
}

void Catalog::apply_local_notes(Disk& disk) {
  for (const std::string& name : noted_subjects(disk, kDroppedNote)) {
    const auto id = CheckpointId::parse(name);
    if (!id) continue;
    whole.erase(*id);
    damaged.erase(*id);
  }
  auto all_marks = read_all_marks(disk);
  for (auto& [id, entry] : whole) {
    const Marks& local = all_marks[id];
    entry.marks = {local.pinned, local.regular || entry.marks.regular, local.protect || entry.marks.protect};
  }
  set_standings(whole, read_troubles(disk));
}

std::set<std::string> noted_subjects(Disk& disk, const char* note) {
  const std::string suffix = cat('.', note);
  std::set<std::string> subjects;
  for (const std::string& name : disk.list(paths::kRemote)) {
    if (name.ends_with(suffix)) subjects.insert(name.substr(0, name.size() - suffix.size()));
  }
  return subjects;
}

void set_note(Disk& disk, const std::string& subject, const char* note, bool on) {
  const std::string path = cat(paths::kRemote, '/', subject, '.', note);
  if (disk.exists(path) == on) return;
  on ? touch_file(disk, path) : disk.remove(path);
  disk.sync_directory(paths::kRemote);
}

std::map<CheckpointId, Entry> with_remote(std::map<CheckpointId, Entry> local, const Catalog& catalog) {
  local.insert(catalog.whole.begin(), catalog.whole.end());
  return local;
}

}  // namespace ckptd
