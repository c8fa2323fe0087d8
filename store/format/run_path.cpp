#include "store/format/run_path.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "store/format/files.hpp"
#include "store/format/history.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 9> kRunFolders{
    paths::kCheckpoints, paths::kPacks, paths::kAttempts, paths::kMarks, paths::kDamaged,
    paths::kRemote,      "locks",       "baselines",      paths::kCopies};

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

// The first names in a directory. Asking for each by name would have NFS remember that it is missing, just
// before another rank makes it.
std::set<std::string> some_names_in(const fs::path& directory) {
  constexpr std::size_t kEnough = 1000;
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end; !error && entry != end && names.size() < kEnough;
       entry.increment(error))
    names.insert(entry->path().filename());
  return names;
}

bool is_manifest_name(const std::string& name) {
  return name.starts_with("rank-") && name.ends_with(".manifest");
}
bool is_pack_name(const std::string& name) { return pack_owner(name).has_value(); }

// The name of one of the checkpoints' directories in here.
std::optional<std::string> checkpoint_within(const fs::path& directory) {
  for (const std::string& name : some_names_in(directory)) {
    if (CheckpointId::parse(name) && std::ranges::any_of(some_names_in(directory / name), is_manifest_name))
      return name;
  }
  return std::nullopt;
}

bool is_a_run(const fs::path& directory) {
  return is_there(directory / paths::kPacks) &&
         (is_there(directory / paths::kRun) || checkpoint_within(directory / paths::kCheckpoints));
}

[[noreturn]] void refuse_path(const fs::path& path, const std::string& what, const std::string& cure) {
  fail(ErrorCode::invalid_argument, in_quotes(path.native()), " is not a run, but ", what, ". ", cure);
}

void refuse_within_run(const fs::path& path, const fs::path& resolved) {
  fs::path child;
  for (fs::path at = resolved; at.has_relative_path(); child = at.filename(), at = at.parent_path()) {
    const std::string name = at.filename();
    const bool is_own = std::ranges::count(kRunFolders, name) > 0 || name == paths::kRun;
    if (!is_own || !is_a_run(at.parent_path())) continue;
    const std::string run = in_quotes(at.parent_path().native());
    const auto id = name == paths::kCheckpoints ? CheckpointId::parse(child.native()) : std::nullopt;
    if (!id)
      refuse_path(path, "a place within the run " + run,
                  "Open that run, or choose a directory outside its own folders for a new one");
    refuse_path(path, cat(at / child == resolved ? "" : "a part of ", "a checkpoint of the run ", run),
                cat("Open that run, and ask for step ", id->step, ". `ckpt cp ", run, " DESTINATION --step ",
                    id->name(), "` makes a run of this checkpoint alone"));
  }
}

bool lacks_its_packs(const fs::path& directory) {
  try {
    const auto record = newest_record(*open_disk(directory));
    return record && !record->packs.empty();
  } catch (const Error&) {
    return false;  // whoever reads it says why that fails
  }
}

// What a directory without run.json is, if it has only some of a run's files.
std::string describe_fragment(const fs::path& directory, const std::set<std::string>& names) {
  const bool has_checkpoints =
      names.contains(paths::kCheckpoints) && checkpoint_within(directory / paths::kCheckpoints);
  const bool has_packs = names.contains(paths::kPacks) &&
                         std::ranges::any_of(some_names_in(directory / paths::kPacks), is_pack_name);
  if (has_checkpoints) {
    const bool is_whole = has_packs || names.contains(paths::kRemote) || !lacks_its_packs(directory);
    return is_whole ? "" : "a copy of one that lacks packs/, where the tensors are";
  }
  if (has_packs || std::ranges::any_of(names, is_pack_name))
    return "a copy of a run's packs, without the checkpoints that describe them";
  if (const auto name = checkpoint_within(directory))
    return cat("a folder that holds a copy of the checkpoint ", *name, ", without its tensors");
  return {};
}

}  // namespace

void check_run_path(const fs::path& path) {
  constexpr const char* kCopyCure =
      "Open the run that it came from. `ckpt cp RUN DESTINATION --step STEP` makes a copy that stands alone";
  constexpr const char* kCopiedCheckpoint =
      "a copy of one checkpoint's directory, whose tensors are in its run's packs/";
  std::error_code error;
  fs::path resolved = fs::weakly_canonical(path, error);
  if (error) resolved = path;
  const auto names = some_names_in(resolved);
  const bool is_checkpoint = std::ranges::any_of(names, is_manifest_name);
  // A run that has been saved into stays a run, wherever it lies.
  if (names.contains(paths::kRun) && (!is_checkpoint || checkpoint_within(resolved / paths::kCheckpoints)))
    return;
  refuse_within_run(path, resolved);
  if (is_checkpoint) refuse_path(path, kCopiedCheckpoint, kCopyCure);
  const bool may_be_part = fs::is_regular_file(resolved, error) || resolved.filename() == kAdapterRun;
  if (may_be_part && std::ranges::any_of(some_names_in(resolved.parent_path()), is_manifest_name))
    refuse_path(path, cat("a part of ", kCopiedCheckpoint), kCopyCure);
  if (names.contains(kTrainerMarker)) {
    refuse_path(path, "a Trainer's folder, which only refers to a checkpoint",
                cat("Open the run ", in_quotes((resolved.parent_path() / kAdapterRun).native())));
  }
  if (names.contains(kUnfinishedCopy))
    refuse_path(path, "a copy that `ckpt cp` has not finished", "Run that again, or wait for it");
  // A job may have begun a run here since the listing.
  const std::string what = describe_fragment(resolved, names);
  if (!what.empty() && !is_there(resolved / paths::kRun)) refuse_path(path, what, kCopyCure);
}

}  // namespace ckptd
