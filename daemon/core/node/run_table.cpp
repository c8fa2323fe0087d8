#include "daemon/core/node/run_table.hpp"

#include <algorithm>
#include <utility>

#include "store/format/hash.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kRunsPerTurn = 64;
// Until all have had theirs. At ten turns a second, that still renews a lease well before it seems silent.
constexpr std::size_t kMostTurns = 8;

// A ring belongs to a run's UUID and directory, so that a deleted or copied run never inherits one.
std::uint64_t ring_key_of(const std::string& uuid, const DirectoryId& directory,
                          const protocol::Open& request) {
  const std::string kind = request.place.role == protocol::Role::own ? "" : ":copy:" + folder_for(request);
  const std::uint64_t run = HashBits()(hash_of(cat(uuid, ':', directory.device, ':', directory.inode, kind)));
  return run / limits::kRanks * limits::kRanks + request.rank;
}

}  // namespace

std::unique_ptr<RunTable::Entry> RunTable::make_entry(std::uint64_t key, const DirectoryId& directory,
                                                      const protocol::Open& request) {
  auto entry = std::make_unique<Entry>(Entry{services_});
  Services& own = entry->services;
  own.siblings = &siblings_[folder_for(request)];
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
  const std::uint64_t key = ring_key_of(opening.file.uuid, opening.directory, opening.request);
  touched_.insert(key);
  const auto found = runs_.find(key);
  return found != runs_.end() ? *found->second->run
                              : add(key, make_entry(key, opening.directory, opening.request));
}

void RunTable::recover(KeptRing kept, const Config& daemon_config) {
  const std::uint64_t key = kept.note.key;
  auto entry = make_entry(key, {kept.note.device, kept.note.inode}, kept.note.request);
  entry->run->recover(std::move(kept), daemon_config);
  add(key, std::move(entry));
}

void RunTable::erase(const Run& run) {
  const std::uint64_t key = key_of(run);
  keys_.erase(&run);
  runs_.erase(key);
}

void RunTable::touch_next() {
  const std::size_t count = std::min(runs_.size(), std::max(kRunsPerTurn, runs_.size() / kMostTurns + 1));
  auto next = runs_.upper_bound(last_in_turn_);
  for (std::size_t i = 0; i < count; ++i, ++next) {
    if (next == runs_.end()) next = runs_.begin();
    last_in_turn_ = next->first;
    touched_.insert(next->first);
  }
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

// A ring that was recovered without its trainer does not know its run's UUID, but its key shows it.
std::vector<Run*> RunTable::rings_of(const DirectoryId& directory, const std::string& uuid) const {
  std::vector<Run*> found = in(directory);
  std::erase_if(found, [&](const Run* other) {
    if (!other->uuid().empty()) return other->uuid() != uuid;
    return key_of(*other) != ring_key_of(uuid, directory, other->request());
  });
  return found;
}

Run* RunTable::owned_by(const Peer& peer) const {
  if (const auto likely = likely_keys_.find(&peer); likely != likely_keys_.end()) {
    const auto found = runs_.find(likely->second);
    if (found != runs_.end() && found->second->run->is_owned_by(peer)) return found->second->run.get();
  }
  for (const auto& [key, entry] : runs_) {
    if (!entry->run->is_owned_by(peer)) continue;
    if (likely_keys_.size() > 2 * runs_.size()) likely_keys_.clear();  // most of those peers are gone
    likely_keys_[&peer] = key;
    return entry->run.get();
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
