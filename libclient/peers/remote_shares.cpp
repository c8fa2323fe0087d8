#include "libclient/peers/remote_shares.hpp"

#include <algorithm>

#include "libclient/peers/remote_files.hpp"
#include "store/format/catalog.hpp"
#include "store/format/files.hpp"
#include "store/history/install.hpp"

namespace ckptd {
namespace {

using Paths = RemoteFolder::Paths;

constexpr const char* kRecords = "remote/records";  // those of the remote, in its layout
constexpr const char* kOutgoing = "remote/outgoing";

// A path on the remote, as a folder of copies and the path within that.
std::pair<std::string, std::string> split_at_folder(const std::string& path) {
  const std::size_t slash =
      path.starts_with(cat(paths::kCopies, '/')) ? path.find('/', path.find('/') + 1) : std::string::npos;
  if (slash == std::string::npos) return {"", path};
  return {path.substr(0, slash), path.substr(slash + 1)};
}

std::string path_in(const std::string& folder, const std::string& path) {
  return folder.empty() ? path : cat(folder, '/', path);
}

// The checkpoint that a file of its directory, a mark or a pack is named after.
std::optional<CheckpointId> checkpoint_named_by(const std::string& path) {
  const std::size_t begin = path.find('/') + 1;
  const std::string directory = path.substr(0, begin - 1);
  if (begin == 0 || path.ends_with('/')) return std::nullopt;
  if (directory == paths::kPacks) return pack_owner(path.substr(begin));
  if (directory != paths::kCheckpoints && directory != paths::kMarks) return std::nullopt;
  return CheckpointId::parse(path.substr(begin, path.find_first_of("/.", begin) - begin));
}

struct RemoteShare {
  std::string folder;
  CheckpointId id;
  std::optional<Record> record;  // empty if it cannot be read
};

// Fetches the records that it has not seen, and forgets those that are gone.
std::vector<RemoteShare> read_remote_records(const PeerContext& context, const RemoteFolder::Listing& files) {
  Disk& disk = *context.disk;
  std::vector<RemoteShare> shares;
  Paths news;
  for (const auto& [path, size_bytes] : files) {
    const auto [folder, inner] = split_at_folder(path);
    const auto id = checkpoint_named_by(inner);
    if (!id || inner != paths::record(*id)) continue;
    shares.push_back({folder, *id});
    if (disk.size_of(path_in(kRecords, path)) != size_bytes) news.push_back(path);
  }
  RemoteFolder(disk, context.session, "").download(news, kRecords);
  for (auto& [folder, id, record] : shares) {
    const std::string cached = path_in(kRecords, path_in(folder, paths::record(id)));
    try {
      record = Record::parse(read_file(disk, cached, limits::kLargestRecordBytes).value_or(""), cached);
    } catch (const CorruptCheckpoint&) {
      disk.remove(cached);
    }
  }
  return shares;
}

bool has_all_files(const RemoteFolder::Listing& files, const std::string& folder, const Record& record) {
  return std::ranges::all_of(
             record.manifest_paths(),
             [&](const std::string& path) { return files.contains(path_in(folder, path)); }) &&
         std::ranges::all_of(record.packs, [&](const auto& pack) {
           const auto file = files.find(path_in(folder, paths::pack(pack.first)));
           return file != files.end() && file->second == pack.second;
         });
}

}  // namespace

Inventory list_remote(const PeerContext& context) {
  Disk& disk = *context.disk;
  const auto files = RemoteFolder(disk, context.session, "").list();
  Inventory found;
  const auto dropped = noted_subjects(disk, kSharesDroppedNote);
  for (const auto& [folder, id, record] : read_remote_records(context, files)) {
    if (dropped.contains(id.name())) continue;  // the next pruning takes it
    if (!record || record->id != id || !has_all_files(files, folder, *record)) {
      found.faults.push_back(
          {id, cat(in_quotes(path_in(folder, paths::checkpoint(id))), " is damaged on the remote")});
      continue;
    }
    KnownStep step = KnownStep::of(*record);
    step.shares[0].on_remote = folder;
    found.add(std::move(step));
    if (disk.exists(paths::record(id))) continue;
    for (const char* mark : {kPinMark, kRegularMark, kProtectMark}) {
      if (files.contains(paths::mark(id, mark)) && !disk.exists(paths::mark(id, mark)))
        set_mark(disk, id, mark, true);
    }
  }
  return found;
}

void upload_share(const PeerContext& context, const Task& task, const KnownStep& step,
                  const KnownShare& share) {
  for (const std::string& name : folders_of_node(*context.disk)) {
    const auto folder = folder_of(context.disk, name);
    const auto record = read_record(*folder, step.id);
    if (!record || record->nonce != step.nonce || record->ranks() != share.ranks) continue;
    const std::string there = paths::copies_of(share.ranks.first());
    const RemoteFolder remote(*context.disk, context.session, there);
    const auto files = remote.list();
    Paths missing;
    for (const auto& [pack, size_bytes] : record->packs) {
      const auto file = files.find(paths::pack(pack));
      if (file == files.end() || file->second != size_bytes) missing.push_back(paths::pack(pack));
    }
    const auto damage = find_damage(*folder, *record,
                                    {[&missing](const std::string& pack, std::uint64_t) {
                                       return std::ranges::binary_search(missing, paths::pack(pack));
                                     },
                                     [&] {
                                       ++context.progress;
                                       task.check();
                                     }});
    if (!damage.empty())
      fail(ErrorCode::corrupt, "step ", step.id.step,
           " is damaged, and was not uploaded: ", damage.begin()->second);
    for (std::string& path : record->manifest_paths()) missing.push_back(std::move(path));
    remote.upload(name, missing);
    if (!has_all_files(remote.list(), "", *record))
      fail(ErrorCode::io, "the remote does not list what was uploaded to ", in_quotes(there));
    return remote.upload(name, {paths::record(step.id)});
  }
  fail(ErrorCode::not_found, "the checkpoint of step ", step.id.step, " has been removed");
}

void prune_remote(const PeerContext& context, const std::map<CheckpointId, Marks>& kept,
                  const CheckpointId& newest) {
  Disk& disk = *context.disk;
  const RemoteFolder remote(disk, context.session, "");
  const auto files = remote.list();
  Paths records;
  std::set<std::string> needed;
  std::map<std::string, CheckpointId> in_doubt;  // by folder: an unreadable record may need any older pack
  for (const auto& [folder, id, record] : read_remote_records(context, files)) {
    if (id <= newest && !kept.contains(id) && record) {
      records.push_back(path_in(folder, paths::record(id)));
      continue;
    }
    if (!record) in_doubt[folder] = id;
    for (const auto& [name, size_bytes] : record.value_or(Record{}).packs)
      needed.insert(path_in(folder, paths::pack(name)));
  }
  Paths new_marks;
  for (const auto& [id, marks] : kept) {
    for (const auto& [mark, is_on] :
         {std::pair(kPinMark, marks.pinned), std::pair(kRegularMark, marks.regular),
          std::pair(kProtectMark, marks.protect)}) {
      if (is_on) needed.insert(paths::mark(id, mark));
      if (is_on && !files.contains(paths::mark(id, mark))) new_marks.push_back(paths::mark(id, mark));
    }
  }
  if (!new_marks.empty()) make_folder(disk, cat(kOutgoing, '/', paths::kMarks));
  for (const std::string& path : new_marks) touch_file(disk, path_in(kOutgoing, path));
  remote.upload(kOutgoing, new_marks);
  remove_tree(disk, kOutgoing);

  Paths rest;
  for (const auto& [path, size_bytes] : files) {
    const auto [folder, inner] = split_at_folder(path);
    const auto id = checkpoint_named_by(inner);
    if (!id || *id > newest || needed.contains(path) || inner == paths::record(*id)) continue;
    const bool is_of_kept = inner.starts_with(paths::kCheckpoints) && kept.contains(*id);
    if (!is_of_kept && !(in_doubt.contains(folder) && *id <= in_doubt[folder])) rest.push_back(path);
  }
  remote.remove(records);
  remote.remove(rest);
  for (const std::string& path : records) remove_tree(disk, directory_of(path_in(kRecords, path)));
}

}  // namespace ckptd
