#include <sys/resource.h>

#include <algorithm>

#include "cli/adapter_files.hpp"
#include "cli/cli.hpp"
#include "cli/new_run.hpp"
#include "cli/transfer.hpp"
#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "libclient/session/opening.hpp"
#include "store/disk/view.hpp"
#include "store/format/files.hpp"
#include "store/format/run_path.hpp"
#include "store/format/shares.hpp"
#include "store/history/copy.hpp"
#include "store/history/verify.hpp"

namespace ckptd::cli {
namespace {

namespace fs = std::filesystem;

// Directories of one run.
struct Origin {
  std::vector<std::shared_ptr<Disk>> disks;
  std::vector<std::shared_ptr<Disk>> folders;  // those, and the copies in them
  std::vector<fs::path> adapter_folders;       // those that were named in place of the run in them
  RunFile file;
};

Origin open_origin(const std::vector<std::string>& directories) {
  Origin origin;
  for (const std::string& directory : directories) {
    fs::path path = absolute_path(directory);
    check_run_path(path);
    if (const auto outer = open_disk(path); !outer->exists(paths::kRun) && outer->exists(kAdapterRun)) {
      origin.adapter_folders.push_back(path);
      path /= kAdapterRun;
    }
    const auto& disk = origin.disks.emplace_back(open_run(path));
    for (const std::string& name : folders_of_node(*disk)) origin.folders.push_back(folder_of(disk, name));
    const RunFile file = RunFile::read(*disk).value_or(RunFile{});
    if (origin.disks.size() == 1) origin.file = file;
    if (directories.size() > 1 && file.uuid.empty()) {
      fail(
          ErrorCode::invalid_argument, disk->label(paths::kRun),
          " is missing, so it is not known whether the directories hold one run. Copy from only one of them");
    }
    if (file.uuid != origin.file.uuid) {
      fail(ErrorCode::invalid_argument, in_quotes(directories[0]), " and ", in_quotes(directory),
           " are different runs. Copy each to a destination of its own");
    }
    origin.file.finished_at = std::max(origin.file.finished_at, file.finished_at);
  }
  return origin;
}

// Where the directories are those of a job's nodes, a step counts only if they have all its parts together.
CheckpointId pick_among_shares(const Origin& origin, const std::string& name,
                               std::vector<std::string>& notes) {
  std::map<CheckpointId, Entry> entries;
  std::map<CheckpointId, RankSet> ranks;
  for (const auto& folder : origin.folders) {
    for (auto& [id, entry] : History::read(*folder).entries) {
      const bool healthy = entry.record.healthy && entries[id].record.healthy;
      if (ranks[id].empty() || entry.record.ranks().first() == 0) entries[id] = entry;
      entries[id].record.healthy = healthy;
      ranks[id].add(entry.record.ranks());
    }
  }
  std::string gap;
  for (const auto& [id, held] : ranks) {
    const RankSet missing = held.missing(entries[id].record.size_of_job());
    gap = missing.empty()
              ? ""
              : cat("these directories lack the parts of ", missing.describe(), " of step ", id.step);
    if (!missing.empty() || (name == "healthy" && !entries[id].record.healthy)) entries.erase(id);
  }
  auto ids = ranked(entries, origin.file.retention.ranking);
  if (name != "best") {
    ids.clear();
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) ids.push_back(entry->first);
    origin.file.troubles.demote(ids, name == "healthy" ? Standing::troubled : Standing::abandoned);
  }
  if (ids.empty()) {
    fail(ErrorCode::not_found, gap.empty() ? cat("the run has no checkpoint ", in_quotes(name))
                                           : gap + ". Name those of the other nodes too");
  }
  if (!gap.empty()) notes.push_back(gap);
  return ids.front();
}

// What the name means in all the directories together.
CheckpointId find_in_any(const Origin& origin, const std::string& name, std::vector<std::string>& notes) {
  const bool is_a_pick = name == "latest" || name == "healthy" || name == "best";
  if (is_a_pick && std::ranges::any_of(origin.disks, [](const auto& disk) { return holds_shares(*disk); }))
    return pick_among_shares(origin, name, notes);
  std::map<CheckpointId, Entry> found;
  std::exception_ptr first_failure;
  for (const auto& disk : origin.disks) {
    try {
      const CheckpointId id = find_checkpoint(*disk, name);
      Entry& entry = found[id];
      if (const auto record = name == "best" ? read_record(*disk, id) : std::nullopt) entry.record = *record;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found) throw;
      if (!first_failure) first_failure = std::current_exception();
    }
  }
  if (found.empty()) std::rethrow_exception(first_failure);
  const auto best = ranked(found, origin.file.retention.ranking);
  return best.empty() ? found.rbegin()->first : best.front();
}

// "latest" passes over a checkpoint whose record is unreadable, which must not go unnoticed.
void note_lost_records(const Origin& origin, const CheckpointId& newest, std::vector<std::string>& notes) {
  for (const auto& disk : origin.disks) {
    for (const CheckpointId& id : list_checkpoints(*disk)) {
      try {
        if (id > newest) read_record(*disk, id);
      } catch (const CorruptCheckpoint& error) {
        notes.push_back(cat("the newer checkpoint ", id.name(), " is damaged: ", error.what()));
      }
    }
  }
}

std::size_t descriptors_to_spare() {
  constexpr rlim_t kForOtherUses = 128;
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return 0;
  if (const rlimit raised{limit.rlim_max, limit.rlim_max}; ::setrlimit(RLIMIT_NOFILE, &raised) == 0)
    limit = raised;
  return limit.rlim_cur - std::min(limit.rlim_cur, kForOtherUses);
}

struct Copied {
  std::vector<Record> records;
  std::vector<std::string> files;
  std::vector<std::string> notes;
};

void stage_adapter_files(const Origin& origin, const Record& record, const NewRun& run, Copied& copied) {
  const std::size_t before = copied.files.size();
  for (const fs::path& folder : origin.adapter_folders) {
    for (std::string& name : copy_adapter_files(folder, record, run.staging()))
      copied.files.push_back(std::move(name));
  }
  if (!origin.adapter_folders.empty() && copied.files.size() == before)
    copied.notes.push_back(cat("no file or folder of the framework refers to ", record.id.name()));
}

Copied copy_once(const Origin& origin, const std::vector<std::string>& names, const NewRun& run) {
  Copied copied;
  Progress progress("copying");
  const auto on_progress = watch_transfer(progress);
  std::set<CheckpointId> ids;
  for (const std::string& name : names) ids.insert(find_in_any(origin, name, copied.notes));
  CheckpointCopy copy(origin.folders, ids, descriptors_to_spare());
  for (const Record& record : copy.records()) stage_adapter_files(origin, record, run, copied);
  if (std::ranges::count(names, "latest") > 0) note_lost_records(origin, *ids.rbegin(), copied.notes);
  copied.records = copy.write(run.disk(), on_progress);
  for (const std::string& fault : copy.faults())
    copied.notes.push_back(cat(fault, ", so another directory's copy was taken"));
  for (const Record& record : copied.records) {
    if (!record.healthy)
      copied.notes.push_back(cat("step ", record.id.step, " is unhealthy. See --step healthy"));
  }
  return copied;
}

// A name such as "latest" means another checkpoint once retention has removed the first.
Copied copy_with_retries(const Origin& origin, const std::vector<std::string>& names, NewRun& run) {
  constexpr int kTries = 20;
  for (int tries = 1;; ++tries) {
    try {
      return copy_once(origin, names, run);
    } catch (const CheckpointRemoved&) {
      if (tries == kTries) throw;
      run.clear();
    }
  }
}

void read_back(Disk& disk) {
  Progress progress("verifying");
  const Verdict verdict = verify_run(disk, watch_transfer(progress));
  if (verdict.damaged.empty()) return;
  fail(ErrorCode::io,
       "the copy does not read back as it was written: ", *verdict.damaged.begin()->second.faults.begin(),
       ". Check that disk");
}

void report_copy(const Copied& copied, const fs::path& run, bool json) {
  std::vector<std::string> names;
  std::uint64_t size_bytes = 0;
  for (const Record& record : copied.records) {
    names.push_back(record.id.name());
    size_bytes += record.written_bytes;
    if (!json) print_line(cat("copied ", record.id.name(), ": ", format_bytes(record.written_bytes)));
  }
  if (json) {
    return print_json(Dict{{"path", run.native()},
                           {"checkpoints", list_of(names)},
                           {"bytes", size_bytes},
                           {"files", list_of(copied.files)},
                           {"notes", list_of(copied.notes)}});
  }
  for (const std::string& name : copied.files) print_line("copied " + name);
  for (const std::string& note : copied.notes) print_line("note: " + note);
  print_line(cat("the new run is ", run.native(), ", of ", format_bytes(size_bytes)));
}

}  // namespace

int cp(const Arguments& arguments) {
  const Origin origin = open_origin(arguments.sources);
  auto names = arguments.checkpoints;
  if (names.empty()) names = {"latest"};
  const fs::path destination = absolute_path(arguments.directory);
  const bool takes_folder = !origin.adapter_folders.empty();
  if (takes_folder && destination.filename() == kAdapterRun)
    fail(ErrorCode::invalid_argument,
         "the source is a framework's folder, so the destination must be one too: ",
         in_quotes(destination.parent_path().native()));
  const fs::path path = takes_folder ? destination / kAdapterRun : destination;
  defer_signals();
  NewRun run(destination, path);
  Copied copied = copy_with_retries(origin, names, run);
  read_back(run.disk());
  RunFile file = origin.file.for_copy(path.filename(), wall_seconds());
  if (file.finished_at != copied.records.back().id) file.finished_at.reset();
  file.troubles.end_before(copied.records.back().id.attempt + 1);
  run.publish(file);
  if (!takes_folder && fs::path(origin.disks[0]->root()).filename() == kAdapterRun)
    copied.notes.emplace_back("to copy the framework's own files too, name the folder that holds the run");
  report_copy(copied, path, arguments.json);
  return 0;
}

}  // namespace ckptd::cli
