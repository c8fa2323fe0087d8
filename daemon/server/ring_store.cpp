#include "daemon/server/ring_store.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "common/os/limits.hpp"
#include "common/os/shared_memory.hpp"
#include "common/os/system.hpp"
#include "daemon/core/base/log.hpp"
#include "daemon/server/systemd.hpp"

namespace ckptd {
namespace {

// The version is in the name, so that no release reads a note or a slot of another layout.
std::string note_prefix() { return cat("note", protocol::kVersion, '-'); }

struct Inventory {
  KeptRing::Note note;
  std::string directory;
  std::string pidfd;
  std::vector<std::string> slots;
  CKPTD_FIELDS(note, directory, pidfd, slots)
};

Fd write_inventory(const Inventory& inventory) {
  const std::string bytes = encode(inventory);
  Fd fd(::memfd_create("ckptd-note", MFD_CLOEXEC));
  if (!fd || ::write(fd.get(), bytes.data(), bytes.size()) != static_cast<ssize_t>(bytes.size()))
    fail_errno("cannot write its note");
  return fd;
}

Inventory read_inventory(const Fd& fd) {
  std::string bytes(2 * limits::kMessageBytes, '\0');
  const ssize_t size = ::pread(fd.get(), bytes.data(), bytes.size(), 0);
  if (size < 0) fail_errno("cannot read its note");
  return decode<Inventory>(std::string_view(bytes).substr(0, static_cast<std::size_t>(size)));
}

KeptRing assemble(const Inventory& inventory, const std::map<std::string, Fd>& stored) {
  const auto shared = [&stored](const std::string& name) {
    return stored.contains(name) ? std::make_shared<const Fd>(duplicate(stored.at(name).get())) : nullptr;
  };
  KeptRing ring{inventory.note, shared(inventory.directory), shared(inventory.pidfd)};
  if (!ring.directory)
    fail(ErrorCode::not_found, "the store lacks the directory of ", in_quotes(ring.note.request.path));
  for (const std::string& name : inventory.slots) {
    if (stored.contains(name)) ring.slots.push_back(duplicate(stored.at(name).get()));
  }
  return ring;
}

}  // namespace

std::vector<KeptRing> RingStore::recover(const std::map<std::string, Fd>& stored) {
  std::vector<KeptRing> rings;
  // Names sort by generation, so each ring's newest note comes first.
  for (auto entry = stored.rbegin(); entry != stored.rend(); ++entry) {
    const auto& [name, fd] = *entry;
    stored_.insert(name);
    if (!name.starts_with("note")) continue;
    try {
      if (!name.starts_with(note_prefix()))
        fail(ErrorCode::daemon, "it is from a release with another layout");
      generation_ = std::max<std::uint64_t>(generation_,
                                            std::strtoull(name.c_str() + note_prefix().size(), nullptr, 16));
      const Inventory inventory = read_inventory(fd);
      if (names_.contains(inventory.note.key)) continue;
      rings.push_back(assemble(inventory, stored));
      std::set<std::string>& names =
          names_[inventory.note.key] = {name, inventory.directory, inventory.pidfd};
      names.insert(inventory.slots.begin(), inventory.slots.end());
    } catch (const Error& error) {
      log::warning("gave up a ring in systemd's store: ", error.what());
    }
  }
  sweep();
  return rings;
}

void RingStore::keep(const KeptRing& ring) {
  if (!is_enabled()) return;
  if (ring.slots.empty() && !ring.uploads) return drop(ring.note.key);
  std::set<std::string> names;
  const auto add = [&](const std::string& name, const Fd& fd) {
    names.insert(name);
    if (stored_.contains(name)) return name;
    if (stored_.size() >= capacity_)
      fail(ErrorCode::busy, "it is full. Raise FileDescriptorStoreMax and FDSTORE in the unit");
    if (!systemd::store(name, fd.get())) fail(ErrorCode::io, "the manager does not answer");
    stored_.insert(name);
    return name;
  };
  try {
    // systemd drops a second descriptor of the same file, so each is named after its file, and rings share
    // it.
    Inventory inventory{ring.note, add(cat("dir-", ring.note.device, '-', ring.note.inode), *ring.directory)};
    const ProcessId& trainer = ring.note.request.process;
    if (ring.pidfd)
      inventory.pidfd =
          add(cat("pid-", trainer.pid_namespace, '-', trainer.pid, '-', trainer.start_ticks), *ring.pidfd);
    for (const Fd& slot : ring.slots)
      inventory.slots.push_back(add(cat("slot-", inode_of(slot.get())), slot));
    add(note_prefix() + format_hex(++generation_), write_inventory(inventory));
  } catch (const Error& error) {
    log::warning("run ", in_quotes(ring.note.id),
                 ": cannot keep the ring in systemd's store: ", error.what());
    return drop(ring.note.key);  // a part of a ring might pass an older snapshot off as the newest
  }
  names_[ring.note.key] = std::move(names);
  sweep();
}

void RingStore::clear() {
  names_.clear();
  sweep();
}

void RingStore::drop(std::uint64_t key) {
  names_.erase(key);
  sweep();
}

void RingStore::sweep() {
  std::set<std::string> unused = stored_;
  for (const auto& [ring, used] : names_) {
    for (const std::string& name : used) unused.erase(name);
  }
  // Notes go first, so that none is left to name what is gone.
  for (const bool notes : {true, false}) {
    for (const std::string& name : unused) {
      if (name.starts_with("note") != notes) continue;
      systemd::unstore(name);
      stored_.erase(name);
    }
  }
}

}  // namespace ckptd
