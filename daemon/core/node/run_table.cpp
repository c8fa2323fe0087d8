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

std::unique_ptr<RunTable::Entry> RunTable::make_entry(std::uint64_t key, const DirectoryId& directory) {
  auto entry = std::make_unique<Entry>(Entry{services_});
  Services& own = entry->services;
  own.siblings = &siblings_;
  own.advance_soon = [this, key] { touched_.insert(key); };
  own.background = [this, key](Work work, Completion completion) {
    services_.background(std::move(work),
                         [this, key, completion = std::move(completion)](const std::exception_ptr& error) {
                           touched_.insert(key);
                           completion(error);
                         });
  };
  entry->run = std::make_unique<Run>(own, share_, key, directory);
  return entry;
}

Run& RunTable::add(std::uint64_t key, std::unique_ptr<Entry> entry) {
  Run& run = *entry->run;
  auto& place = runs_[key];
  if (place) keys_.erase(place->run.get());
  place = std::move(entry);
  keys_[&run] = key;
  return run;
}

Run& RunTable::find_or_add(const Opening& opening) {
  const std::uint64_t key = ring_key_of(opening);
  touched_.insert(key);
  const auto found = runs_.find(key);
  return found != runs_.end() ? *found->second->run : add(key, make_entry(key, opening.directory));
}

void RunTable::recover(KeptRing kept, const Config& daemon_config) {
  const std::uint64_t key = kept.note.key;
  auto entry = make_entry(key, {kept.note.device, kept.note.inode});
  entry->run->recover(std::move(kept), daemon_config);
  add(key, std::move(entry));
}

void RunTable::erase(const Run& run) {
  const std::uint64_t key = key_of(run);
  keys_.erase(&run);
  runs_.erase(key);
}

std::vector<Run*> RunTable::take_touched() {
  std::vector<Run*> found;
  for (const std::uint64_t key : std::exchange(touched_, {})) {
    if (const auto entry = runs_.find(key); entry != runs_.end()) found.push_back(entry->second->run.get());
  }
  return found;
}

std::vector<Run*> RunTable::all() const {
  std::vector<Run*> found;
  found.reserve(runs_.size());
  for (const auto& [key, entry] : runs_) found.push_back(entry->run.get());
  return found;
}

std::vector<Run*> RunTable::in(const DirectoryId& directory) const {
  std::vector<Run*> found = all();
  std::erase_if(found, [&directory](const Run* run) { return run->directory() != directory; });
  return found;
}

Run* RunTable::owned_by(const Peer& peer) const {
  for (const auto& [key, entry] : runs_) {
    if (entry->run->is_owned_by(peer)) return entry->run.get();
  }
  return nullptr;
}

std::set<DirectoryId> RunTable::recovering() const {
  std::set<DirectoryId> directories;
  for (const auto& [key, entry] : runs_) {
    if (entry->run->is_recovering()) directories.insert(entry->run->directory());
  }
  return directories;
}

}  // namespace ckptd
