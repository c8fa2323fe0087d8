#pragma once

// Where things lie in a run's directory, and how small files are read and written.

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "ckptd/value.hpp"
#include "common/os/wire.hpp"
#include "common/state/checkpoint_id.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

// Every file is written in the newest version, and read in any.
inline constexpr std::uint32_t kFormatVersion = 2;
inline constexpr std::uint32_t kOldestFormatVersion = 1;

namespace paths {
inline constexpr const char* kRun = "run.json";
inline constexpr const char* kAttempts = "attempts";
inline constexpr const char* kCheckpoints = "checkpoints";
inline constexpr const char* kPacks = "packs";
inline constexpr const char* kMarks = "marks";
inline constexpr const char* kDamaged = "damaged";
inline constexpr const char* kCopies = "copies";
inline constexpr const char* kRecent = "recent";
inline constexpr const char* kOpenLock = "locks/open";
inline constexpr const char* kWriteLock = "locks/write";
inline constexpr const char* kPinLock = "locks/pin";
// See store/format/catalog.hpp and remote/ for these.
inline constexpr const char* kRemote = "remote";
inline constexpr const char* kCatalog = "remote/catalog";
inline constexpr const char* kIncoming = "remote/incoming";
inline constexpr const char* kCatalogLock = "locks/catalog";
inline constexpr const char* kUploadLock = "locks/upload";
inline constexpr const char* kFetchLock = "locks/fetch";

inline std::string attempt(std::uint32_t number) { return cat(kAttempts, '/', attempt_name(number)); }
inline std::string checkpoint(const CheckpointId& id) { return cat(kCheckpoints, '/', id.name()); }
inline std::string record(const CheckpointId& id) { return checkpoint(id) + "/metadata.json"; }
// An empty file that is made after the commit. With it, a lost record does not look like an unfinished
// commit.
inline std::string commit_marker(const CheckpointId& id) { return checkpoint(id) + "/committed"; }
// The record's name once its removal has begun.
inline std::string tombstone(const CheckpointId& id) { return checkpoint(id) + "/removed"; }
inline std::string manifest(const CheckpointId& id, std::uint32_t rank) {
  return cat(checkpoint(id), "/rank-", rank, ".manifest");
}
inline std::string shared(const CheckpointId& id) { return checkpoint(id) + "/shared.manifest"; }
inline std::string mark(const CheckpointId& id, const char* name) {
  return cat(kMarks, '/', id.name(), '.', name);
}
// See store/commit/joint.hpp for these four.
inline std::string offer(const CheckpointId& id, std::uint32_t rank) {
  return cat(checkpoint(id), "/rank-", rank, ".offer");
}
inline std::string assignment(const CheckpointId& id) { return checkpoint(id) + "/assignment"; }
inline std::string given_up(const CheckpointId& id) {
  return cat(attempt(id.attempt), '/', id.name(), ".given-up");
}
inline std::string persist_requests(std::uint32_t number) { return attempt(number) + "/calls"; }
// A folder, laid out as a run, for copies of the parts of another node, whose first rank this is.
inline std::string copies_of(std::uint32_t first_rank) { return cat(kCopies, '/', first_rank); }
inline std::string pack(std::string_view name) { return cat(kPacks, '/', name); }
}  // namespace paths

// CHECKPOINT.rRANK.TOKEN.NUMBER.pack. The token is new for each try, so that no name is ever used twice.
std::string pack_name(const CheckpointId& id, std::uint32_t rank, std::uint64_t token, std::size_t number);
// The checkpoint that wrote a pack. Empty for a name that ckptd did not make.
std::optional<CheckpointId> pack_owner(std::string_view name);
// The rank that did, for a name that has an owner.
std::uint32_t pack_writer(std::string_view name);
std::string directory_of(const std::string& path);
bool is_temporary_name(std::string_view name);
std::string temporary_name(const std::string& path);

// Empty when the file is missing. Throws CorruptCheckpoint when it is over the limit or the disk cannot read
// it.
std::optional<std::string> read_file(Disk& disk, const std::string& path, std::size_t limit_bytes);

void write_all(File& file, std::uint64_t offset, std::span<const std::byte> bytes);

// A file would be larger than its readers take, so trying again cannot help.
class TooLarge : public Error {
 public:
  explicit TooLarge(const std::string& message) : Error(ErrorCode::invalid_argument, message) {}
};
// Returns the content of a file that is about to be written. Throws TooLarge, naming `what` and the `cure`.
std::string within_limit(std::string content, std::size_t limit_bytes, std::string_view what,
                         std::string_view cure);

// Both give the file its name only once it is synced, and sync its directory.
void replace_file(Disk& disk, const std::string& path, std::string_view content);
bool publish_file(Disk& disk, const std::string& path, std::string_view content);  // false when it exists

// For what only running processes need, so nothing is synced.
void replace_hint(Disk& disk, const std::string& path, std::string_view content);
// Makes an empty file, if there is none.
void touch_file(Disk& disk, const std::string& path);

// A JSON object that starts with a checksum of the rest of its text, then the format version.
std::string seal_json(Dict fields, std::uint32_t version = kFormatVersion);
// Checks both, then calls `read` on the object. Any Error from that becomes CorruptCheckpoint naming `label`.
// The fields after the comma at `end` count towards the checksum, but are not parsed.
void unseal_json(std::string_view text, std::string_view label, const std::function<void(const Value&)>& read,
                 std::size_t end = std::string_view::npos);
// Whether a JSON file, not yet checked, says that it has this format version.
bool has_format_version(std::string_view text, std::uint32_t version);

// A binary file: eight bytes of magic, the format version, the encoded value, and a checksum of all that.
std::string seal_bytes(std::string_view magic, std::string_view encoded);
// Checks all three, then calls `read` on the value. Throws CorruptCheckpoint naming `label`.
void unseal_bytes(std::string_view magic, std::string_view bytes, std::string_view label,
                  const std::function<void(Decoder&)>& read);

template <class T>
std::string seal(std::string_view magic, const T& value) {
  return seal_bytes(magic, encode(value));
}

template <class T>
T unseal(std::string_view magic, std::string_view bytes, std::string_view label,
         void (*validate)(const T&) = nullptr) {
  T value;
  unseal_bytes(magic, bytes, label, [&](Decoder& decoder) {
    decoder(value);
    if (validate != nullptr) validate(value);
  });
  return value;
}

}  // namespace ckptd
