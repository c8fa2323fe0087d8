#include "store/format/files.hpp"

#include <algorithm>
#include <charconv>

#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "store/format/hash.hpp"

namespace ckptd {
namespace {

constexpr std::string_view kSealStart = R"({"checksum":")";
constexpr std::size_t kSealBytes = kSealStart.size() + 32 + 2;
constexpr std::string_view kTemporary = ".ckptd-tmp-";

std::string seal_for(std::string_view rest) { return cat(kSealStart, to_hex(hash_of(rest)), "\","); }

bool is_readable_version(std::int64_t version) {
  return version >= kOldestFormatVersion && version <= kFormatVersion;
}

void check_format_version(std::int64_t version, std::string_view label) {
  if (is_readable_version(version)) return;
  fail(ErrorCode::invalid_argument, label, " has format version ", version,
       ", and this release reads versions ", kOldestFormatVersion, " to ", kFormatVersion, ". Upgrade ckptd");
}

std::string read_up_to(File& file, std::size_t most_bytes) {
  std::string content(most_bytes, '\0');
  std::size_t done = 0;
  while (done < most_bytes) {
    const std::int64_t count = file.read_some(done, std::as_writable_bytes(std::span(content).subspan(done)));
    if (count == 0) break;
    if (count == -EINTR) continue;
    if (count == -EIO) fail(ErrorCode::corrupt, "the disk cannot read ", file.label());
    if (count < 0) throw SystemError(static_cast<int>(-count), "cannot read " + file.label());
    done += static_cast<std::size_t>(count);
  }
  content.resize(done);
  return content;
}

std::string read_whole(File& file, std::size_t limit_bytes) {
  // A network file system may give the size of a file that has since been replaced, and FUSE then ends any
  // read that starts beyond it. So a file that proves longer is read again from its start.
  for (std::uint64_t expected = file.size(); expected <= limit_bytes;) {
    std::string content = read_up_to(file, expected + 1);
    if (content.size() <= expected) return content;
    expected = std::max(expected + 1, std::min<std::uint64_t>(2 * expected, limit_bytes));
  }
  fail(ErrorCode::corrupt, file.label(), " is larger than ", format_bytes(limit_bytes));
}

// A synced file that is removed again unless it has been renamed.
class TemporaryFile {
 public:
  TemporaryFile(Disk& disk, const std::string& destination)
      : disk_(disk), path_(temporary_name(destination)) {}
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() {
    try {
      disk_.remove(path_);
    } catch (const Error&) {
      return;  // it is a harmless leftover
    }
  }

  const std::string& write(std::string_view content, bool sync = true) {
    const auto file = disk_.create(path_, false);
    write_all(*file, 0, std::as_bytes(std::span(content)));
    if (sync) file->sync();
    file->close();
    return path_;
  }

 private:
  Disk& disk_;
  std::string path_;
};

}  // namespace

std::string pack_name(const CheckpointId& id, std::uint32_t rank, std::uint64_t token, std::size_t number) {
  return cat(id.name(), ".r", rank, '.', format_hex(token), '.', number, ".pack");
}

std::optional<CheckpointId> pack_owner(std::string_view name) {
  constexpr std::size_t kLongest = 128;
  if (!name.ends_with(".pack") || name.size() > kLongest || std::count(name.begin(), name.end(), '.') != 4 ||
      name.substr(0, name.size() - 5).find_first_not_of("0123456789abcdefr-.") != std::string_view::npos) {
    return std::nullopt;
  }
  return CheckpointId::parse(name.substr(0, name.find('.')));
}

std::uint32_t pack_writer(std::string_view name) {
  std::uint32_t rank = 0;
  std::from_chars(name.data() + name.find('.') + 2, name.data() + name.size(), rank);
  return rank;
}

std::string directory_of(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return slash == std::string::npos ? "." : path.substr(0, slash);
}

bool is_temporary_name(std::string_view name) { return name.find(kTemporary) != std::string_view::npos; }
std::string temporary_name(const std::string& path) {
  return cat(path, kTemporary, format_hex(random_u64()));
}

std::optional<std::string> read_file(Disk& disk, const std::string& path, std::size_t limit_bytes) {
  for (int tries = 1;; ++tries) {
    const auto file = disk.open(path, false);
    if (!file) return std::nullopt;
    try {
      return read_whole(*file, limit_bytes);
    } catch (const SystemError& error) {
      if ((error.number() != ESTALE && error.number() != ENOENT) || tries == kTriesAfterStaleHandle) throw;
    }
    sleep_seconds(0.03 * tries);  // together, longer than the second for which FUSE remembers a name
  }
}

void write_all(File& file, std::uint64_t offset, std::span<const std::byte> bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const std::int64_t count = file.write_some(offset + done, bytes.subspan(done));
    if (count == -EINTR) continue;
    if (count <= 0)
      throw SystemError(count < 0 ? static_cast<int>(-count) : EIO, "cannot write " + file.label());
    done += static_cast<std::size_t>(count);
  }
}

std::string within_limit(std::string content, std::size_t limit_bytes, std::string_view what,
                         std::string_view cure) {
  if (content.size() <= limit_bytes) return content;
  throw TooLarge(cat(what, " would take ", format_bytes(content.size()), ", and the limit is ",
                     format_bytes(limit_bytes), ". ", cure));
}

void replace_file(Disk& disk, const std::string& path, std::string_view content) {
  disk.rename(TemporaryFile(disk, path).write(content), path);
  disk.sync_directory(directory_of(path));
}

bool publish_file(Disk& disk, const std::string& path, std::string_view content) {
  const bool won = disk.link(TemporaryFile(disk, path).write(content), path);
  disk.sync_directory(directory_of(path));
  return won;
}

void replace_hint(Disk& disk, const std::string& path, std::string_view content) {
  disk.rename(TemporaryFile(disk, path).write(content, false), path);
}

void touch_file(Disk& disk, const std::string& path) {
  try {
    disk.create(path, false)->close();
  } catch (const SystemError& error) {
    if (error.number() != EEXIST) throw;
  }
}

std::string seal_json(Dict fields, std::uint32_t version) {
  fields.insert(fields.begin(), {"format", version});
  const std::string rest = to_json(std::move(fields)).substr(1);
  return seal_for(rest) + rest;
}

bool has_format_version(std::string_view text, std::uint32_t version) {
  return text.size() > kSealBytes && text.substr(kSealBytes).starts_with(cat(R"("format":)", version, ','));
}

void unseal_json(std::string_view text, std::string_view label, const std::function<void(const Value&)>& read,
                 std::size_t end) {
  if (text.size() < kSealBytes || text.substr(0, kSealBytes) != seal_for(text.substr(kSealBytes))) {
    fail(ErrorCode::corrupt, label, " fails its checksum");
  }
  std::int64_t version = kFormatVersion;
  try {
    const Value object = end < text.size() ? from_json(cat(text.substr(0, end), '}')) : from_json(text);
    version = object.at("format").as_int();
    if (is_readable_version(version)) read(object);
  } catch (const Error& error) {
    fail(ErrorCode::corrupt, label, " is malformed: ", error.what());
  }
  check_format_version(version, label);
}

std::string seal_bytes(std::string_view magic, std::string_view encoded) {
  std::string bytes = cat(magic, encode(kFormatVersion), encoded);
  const Hash checksum = hash_of(bytes);
  bytes.append(checksum.data(), checksum.size());
  return bytes;
}

void unseal_bytes(std::string_view magic, std::string_view bytes, std::string_view label,
                  const std::function<void(Decoder&)>& read) {
  const std::string_view sealed = bytes.substr(0, bytes.size() - std::min(bytes.size(), sizeof(Hash)));
  const Hash checksum = hash_of(sealed);
  if (bytes.substr(sealed.size()) != std::string_view(checksum.data(), checksum.size()))
    fail(ErrorCode::corrupt, label, " fails its checksum");
  try {
    Decoder decoder(sealed);
    if (decoder.take(magic.size()) != magic) fail(ErrorCode::corrupt, "it is another kind of file");
    check_format_version(decoder.read<std::uint32_t>(), label);
    read(decoder);
    decoder.expect_end();
  } catch (const CorruptCheckpoint& error) {
    fail(ErrorCode::corrupt, label, " is malformed: ", error.what());
  }
}

}  // namespace ckptd
