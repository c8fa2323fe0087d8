#include "libclient/peers/remote_files.hpp"

#include "store/format/files.hpp"
#include "store/format/locks.hpp"

namespace ckptd {

void RemoteFolder::transfer(protocol::Transfer::Verb verb, const std::string& local,
                            const Paths& paths) const {
  constexpr std::size_t kPathsPerMessage = 4096;
  for (std::span left = paths; !left.empty();) {
    const auto some = left.first(std::min(left.size(), kPathsPerMessage));
    session_.request(protocol::Transfer{verb, local, name_, {some.begin(), some.end()}}, "the remote");
    left = left.subspan(some.size());
  }
}

RemoteFolder::Listing RemoteFolder::list() const {
  disk_.make_directory(paths::kRemote);
  const std::string path = temporary_name(cat(paths::kRemote, "/listing"));
  session_.request(protocol::Transfer{protocol::Transfer::Verb::list, path, name_},
                   "the remote to be listed");
  const auto bytes = read_file(disk_, path, limits::kManifestBytes);
  disk_.remove(path);
  return decode<Listing>(bytes.value_or(""));
}

void RemoteFolder::upload(const std::string& local, const Paths& paths) const {
  transfer(protocol::Transfer::Verb::upload, local, paths);
}

void RemoteFolder::download(const Paths& paths, const std::string& local) const {
  transfer(protocol::Transfer::Verb::download, local, paths);
}

void RemoteFolder::remove(const Paths& paths) const { transfer(protocol::Transfer::Verb::remove, "", paths); }

RemoteParts::RemoteParts(Disk& disk, Session& session, const std::string& folder, const CheckpointId& id,
                         std::function<void()> on_wait)
    : disk_(disk),
      remote_(disk, session, folder),
      on_wait_(std::move(on_wait)),
      staged_(std::make_shared<StagedDisk>(
          disk, folder.empty() ? paths::kIncoming : cat(paths::kIncoming, '/', folder))) {
  fetch({paths::record(id)});
  auto record = read_record(*staged_, id);
  if (!record) fail(ErrorCode::corrupt, "the remote no longer has checkpoint ", id.name());
  parts_.emplace(staged_, std::move(*record));
}

void RemoteParts::fetch(const RemoteFolder::Paths& paths) {
  // Its holder has a deadline of its own.
  constexpr double kLongestFetch_s = 86400;
  if (paths.empty()) return;
  const auto lock = lock_on_all_nodes(disk_, paths::kFetchLock, kLongestFetch_s, on_wait_);
  remote_.download(paths, staged_->folder());
  for (const std::string& path : paths) staged_->add(path);
}

std::shared_ptr<HeldPart> RemoteParts::open(std::uint32_t rank) {
  const Record& whole = record();
  RemoteFolder::Paths manifests = whole.manifest_paths();
  // A share has few, and the other ranks of its node need the rest.
  if (!whole.is_share() && manifests.size() > 1) manifests = {manifests.at(rank), manifests.back()};
  std::erase_if(manifests, [this](const std::string& path) { return staged_->files().contains(path); });
  fetch(manifests);
  return std::make_shared<DiskPart>(staged_, parts_->read(rank), [this](const std::set<std::string>& packs) {
    RemoteFolder::Paths missing;
    for (const std::string& name : packs) {
      const auto size = record().packs.find(name);
      if (size != record().packs.end() && staged_->size_of(paths::pack(name)) != size->second)
        missing.push_back(paths::pack(name));
    }
    fetch(missing);
  });
}

}  // namespace ckptd
