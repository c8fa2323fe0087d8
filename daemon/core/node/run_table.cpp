#include "daemon/core/node/run_table.hpp"

#include "store/format/hash.hpp"

namespace ckptd {
namespace {

// A ring belongs to a run's UUID and directory, so that a deleted or copied run never inherits one.
std::uint64_t ring_key_of(const Opening& opening) {
  const std::uint64_t run = HashBits()(
      hash_of(cat(opening.file.uuid, ':', opening.directory.device, ':', opening.directory.inode)));
  return run / limits::kRanks * limits::kRanks + opening.request.rank;
}

}  // namespace

Run& RunTable::find_or_add(const Opening& opening) {
  const std::uint64_t key = ring_key_of(opening);
  auto& run = runs_[key];
  if (!run) run = std::make_unique<Run>(services_, share_, key, opening.directory);
  return *run;
}

void RunTable::recover(KeptRing kept, const Config& daemon_config) {
  const std::uint64_t key = kept.note.key;
  auto run = std::make_unique<Run>(services_, share_, key, DirectoryId{kept.note.device, kept.note.inode});
  run->recover(std::move(kept), daemon_config);
  runs_[key] = std::move(run);
}

void RunTable::erase(const Run& run) {
  std::erase_if(runs_, [address = &run](const auto& item) { return item.second.get() == address; });
}

std::vector<Run*> RunTable::all() const {
  std::vector<Run*> found;
  found.reserve(runs_.size());
  for (const auto& [key, run] : runs_) found.push_back(run.get());
  return found;
}

std::vector<Run*> RunTable::in(const DirectoryId& directory) const {
  std::vector<Run*> found = all();
  std::erase_if(found, [&directory](const Run* run) { return run->directory() != directory; });
  return found;
}

Run* RunTable::owned_by(const Peer& peer) const {
  for (const auto& [key, run] : runs_) {
    if (run->is_owned_by(peer)) return run.get();
  }
  return nullptr;
}

std::set<DirectoryId> RunTable::recovering() const {
  std::set<DirectoryId> directories;
  for (const auto& [key, run] : runs_) {
    if (run->is_recovering()) directories.insert(run->directory());
  }
  return directories;
}

}  // namespace ckptd
