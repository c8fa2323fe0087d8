#include "exchange/import.hpp"

#include <atomic>
#include <cstring>
#include <filesystem>
#include <set>

#include "common/os/mutex.hpp"
#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/api/paths.hpp"
#include "libclient/session/opening.hpp"
#include "store/disk/probe.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"
#include "store/history/archive.hpp"

namespace ckptd::exchange {
namespace {

namespace fs = std::filesystem;
using Kind = Value::Kind;

constexpr double kLockTimeout_s = 60;

bool holds_tensors(const Value& root) {
  bool found = false;
  walk_tree(root, [&found](const std::string&, const Value& node) {
    found = found || node.is(Kind::tensor);
    return !found;
  });
  return found;
}

void add_tie(Source& source, const std::string& tie) {
  const auto refuse = [&tie](const char* why) {
    fail(ErrorCode::invalid_argument, "cannot tie ", in_quotes(tie), ": ", why);
  };
  const std::size_t equals = tie.find('=');
  Value stored;
  if (equals != 0 && equals != std::string::npos) {
    walk_tree(source.tree,
              [&stored, old = tie.substr(equals + 1)](const std::string& path, const Value& node) {
                if (path == old && node.is(Kind::tensor)) stored = node;
                return true;
              });
  }
  if (stored.is(Kind::none)) refuse("a tie is NEW=OLD, where OLD is the path of a tensor in the source");
  Value& slot = make_path(source.tree, tie.substr(0, equals));
  if (!slot.is(Kind::none) &&
      !(slot.is(Kind::tensor) && source.have_same_bits(slot.as_tensor(), stored.as_tensor())))
    refuse("the source has different values for the two. Drop that tie");
  slot = std::move(stored);
}

// Turns names such as "model/fc.weight" into levels. A name stays whole where a shorter one is in its way.
Dict nest(const Dict& flat) {
  std::set<std::string> names;
  for (const auto& [name, tensor] : flat) names.insert(name.as_string());
  Dict out;
  std::map<std::string, std::size_t> levels;
  for (const auto& [key, tensor] : flat) {
    const std::string& name = key.as_string();
    const std::size_t slash = name.find('/');
    const std::string head = name.substr(0, slash);
    if (slash == 0 || names.contains(head)) {
      out.emplace_back(name, tensor);
      continue;
    }
    check_path_depth(name);
    const auto [level, added] = levels.try_emplace(head, out.size());
    if (added) out.emplace_back(head, Dict{});
    out[level->second].second.as_dict().emplace_back(name.substr(slash + 1), tensor);
  }
  for (const auto& [head, position] : levels) out[position].second = nest(out[position].second.as_dict());
  return out;
}

// Gives the source's tree its place in the state, and returns that path.
std::string arrange(Source& source, const ImportOptions& options) {
  Value& tree = source.tree;
  if (!holds_tensors(tree))
    fail(ErrorCode::not_found, in_quotes(source.origin),
         " holds no tensors. Check that it is the right file");
  if (source.format == kSafetensors || source.format == kHuggingFace || source.format == kFerrotorch)
    tree = parse_file(source.origin, [&tree] { return nest(tree.as_dict()); });
  for (const std::string& tie : options.ties) add_tie(source, tie);
  const bool is_state_dict =
      tree.is(Kind::dict) &&
      std::none_of(tree.as_dict().begin(), tree.as_dict().end(), [](const auto& entry) {
        return is_container(entry.second) && holds_tensors(entry.second) &&
               !value_text(entry.first).ends_with("_extra_state");
      });
  std::string under = options.under.value_or(is_state_dict ? "model" : "");
  under.erase(under.find_last_not_of('/') + 1).erase(0, under.find_first_not_of('/'));
  Value root;
  make_path(root, under) = std::move(tree);
  tree = std::move(root);
  return under;
}

// Holds a run's lease for one import, as a job would. If it made the run, it removes that again unless `keep`
// is called.
class ImportLease {
 public:
  ImportLease(const fs::path& path, const ImportHost& host) : host_(host), disk_(host.disk) {
    if (!disk_) note_what_is_new(path);
    try {
      begin(path);
    } catch (const SystemError&) {
      remove_new_run();
      throw;
    }
  }
  ImportLease(const ImportLease&) = delete;

  ~ImportLease() {
    try {
      const bool alone = !is_superseded(*disk_, number());
      if (!kept_ && alone && !holds_checkpoints(*disk_) && !new_parts_.empty()) {
        remove_new_run();
      } else {
        lease_->renew(Attempt::State::closed, host_.wall_s());
      }
    } catch (const Error&) {
      return;  // the lease lapses with this process
    }
  }

  [[nodiscard]] const std::shared_ptr<Disk>& disk() const { return disk_; }
  [[nodiscard]] std::uint32_t number() const { return lease_->attempt().number; }
  [[nodiscard]] std::uint64_t nonce() const { return lease_->attempt().nonce; }

  void renew_if_due() {
    const double now = host_.wall_s();
    if (now - lease_->attempt().renewed < kLeaseRenewal_s) return;
    if (is_superseded(*disk_, number())) refuse("a job has taken it over");
    lease_->renew(Attempt::State::live, now);
  }

  // The run goes on from the new checkpoint, so it is no longer finished.
  void keep() {
    kept_ = true;
    if (!run_.finished_at) return;
    run_.finished_at.reset();
    run_.write(*disk_);
  }

 private:
  void note_what_is_new(const fs::path& path) {
    std::error_code error;
    if (fs::exists(path, error) && !fs::is_directory(path, error)) {
      fail(ErrorCode::invalid_argument, in_quotes(path.native()),
           " is a file, not a run. Give the run first, then the files to import");
    }
    for (fs::path at = path; at.has_relative_path() && !fs::exists(at, error); at = at.parent_path())
      new_folders_.push_back(at);
    for (const char* name :
         {paths::kRun, paths::kAttempts, paths::kCheckpoints, paths::kPacks, paths::kRecent, "locks"}) {
      if (!fs::exists(path / paths::kRun, error) && !fs::exists(fs::symlink_status(path / name, error)))
        new_parts_.push_back(path / name);
    }
  }

  void begin(const fs::path& path) {
    if (!disk_) {
      Fd directory = make_run_directory(path);
      require_file_system(directory.get(), path, 1);
      disk_ = open_disk(std::move(directory), path);
    }
    const double now = host_.wall_s();
    run_ = RunFile::read_or_create(*disk_, path.filename(), {}, now);
    const std::uint32_t newest = newest_attempt(*disk_);
    if (const auto live = live_attempt(*disk_, now))
      refuse(cat("it is held by a live job: ", live->trainer.describe(), " or its daemon"));
    lease_ = Lease::begin(
        disk_, {newest + 1, random_u64(), std::nullopt, host_.process, disk_->identity().inode, now, now});
    if (!lease_) refuse("a job is opening it");
  }

  [[noreturn]] void refuse(const std::string& why) const {
    fail(ErrorCode::busy, "cannot import into ", in_quotes(disk_->root()), ": ", why,
         ". Try again when that has ended, or import into another directory");
  }

  void remove_new_run() const {
    std::error_code ignored;
    for (const fs::path& part : new_parts_) fs::remove_all(part, ignored);
    for (const fs::path& folder : new_folders_) fs::remove(folder, ignored);
  }

  const ImportHost& host_;
  std::vector<fs::path> new_folders_;  // innermost first
  std::vector<fs::path> new_parts_;
  std::shared_ptr<Disk> disk_;
  RunFile run_;
  std::optional<Lease> lease_;
  bool kept_ = false;
};

class Heartbeat : public Pacer {
 public:
  explicit Heartbeat(std::function<void()> beat) : beat_(std::move(beat)) {}
  void on_progress() override {
    const Lock lock(mutex_);
    beat_();
  }

 private:
  Mutex mutex_;
  std::function<void()> beat_ CKPTD_GUARDED_BY(mutex_);
};

Description describe(const Source& source, FlatTree& flat) {
  Description description{std::move(flat.tree), std::move(flat.arrays)};
  description.metadata =
      to_json(Dict{{"imported_from", absolute_path(source.origin)}, {"format", source.format}});
  std::uint64_t end = 0;
  for (Array& array : description.arrays) {
    array.slot_offset = end;
    end += array.size_bytes();
  }
  return description;
}

// Reads the chunks from the source's files as the writer asks for them.
class ImportedChunks final : public ChunkSource {
 public:
  ImportedChunks(const Source& source, FlatTree& flat)
      : source_(source), flat_(flat), description_(describe(source, flat)) {
    header_.data_bytes = description_.raw_bytes();
  }

  void identify(const CheckpointId& id, std::uint64_t nonce, double time) {
    header_.id = id;
    header_.nonce = nonce;
    header_.time = time;
  }
  [[nodiscard]] std::uint64_t done_bytes() const { return done_bytes_; }

  [[nodiscard]] const SnapshotHeader& header() const override { return header_; }
  [[nodiscard]] const Description& description() const override { return description_; }

  std::span<const std::byte> read(const ChunkPlace& place, std::vector<std::byte>& buffer) const override {
    buffer.resize(place.size_bytes);
    const Tensor& tensor = *flat_.sources[place.array];
    if (tensor.owner) {
      source_.read(tensor, place.offset, buffer);
    } else {  // a long bytes value
      std::memcpy(buffer.data(), static_cast<const std::byte*>(tensor.data) + place.offset, buffer.size());
    }
    if ((done_bytes_ += buffer.size()) == header_.data_bytes) {
      for (const InputFile& file : source_.files) file.check_unchanged();
    }
    return buffer;
  }

 private:
  const Source& source_;
  const FlatTree& flat_;
  Description description_;
  SnapshotHeader header_;
  mutable std::atomic<std::uint64_t> done_bytes_ = 0;
};

void count_tensors(const Value& tree, Imported& imported) {
  std::map<const void*, std::string> first_paths;
  walk_tree(tree, [&](const std::string& path, const Value& node) {
    if (!node.is(Kind::tensor)) return true;
    const auto [first, added] = first_paths.try_emplace(node.as_tensor().data, path);
    if (!added) imported.tied.emplace(path, first->second);
    return true;
  });
  imported.tensors = first_paths.size();
}

}  // namespace

Imported import_source(const std::string& directory, Source& source, const ImportOptions& options,
                       const OnProgress& on_progress, const ImportHost& host) {
  Imported imported{.under = arrange(source, options)};
  count_tensors(source.tree, imported);
  FlatTree flat = parse_file(source.origin, [&] { return flatten(source.tree); });
  ImportedChunks chunks(source, flat);
  ImportLease lease(absolute_path(directory), host);
  chunks.identify({lease.number(), options.step}, lease.nonce(), host.wall_s());
  Heartbeat heartbeat([&] {
    lease.renew_if_due();
    on_progress(chunks.done_bytes(), chunks.header().data_bytes);
  });
  Archive archive(lease.disk());
  auto access = archive.lock(kLockTimeout_s);
  const Entry& entry = access.commit(chunks, Cause::demanded, false, {}, heartbeat);
  lease.keep();
  imported.info = entry.record.info(lease.disk()->root(), entry.marks);
  return imported;
}

}  // namespace ckptd::exchange
