#include <iostream>

#include "cli/remote_access.hpp"
#include "libclient/session/opening.hpp"
#include "remote/fetch.hpp"
#include "store/disk/probe.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"

namespace ckptd::cli {
namespace {

std::set<CheckpointId> chosen_checkpoints(Disk& disk, const Catalog& catalog, const Arguments& arguments) {
  std::set<CheckpointId> ids;
  for (const std::string& name : arguments.checkpoints)
    ids.insert(find_checkpoint(disk, name, Search::newest_anywhere));
  if (!ids.empty()) return ids;
  for (const auto& [id, entry] : catalog.whole) ids.insert(id);
  // Damaged ones are included, so that fetching them reports the damage.
  for (const auto& [id, fault] : catalog.damaged) ids.insert(id);
  if (!arguments.all && !ids.empty()) ids.erase(ids.begin(), std::prev(ids.end()));
  return ids;
}

// A job that is started here without the remote must still number its attempt after all of those there.
void note_attempts(Disk& disk, std::uint32_t newest_there) {
  if (newest_there <= newest_attempt(disk)) return;
  refuse_live_run(disk);
  disk.make_directory(paths::kAttempts);
  disk.make_directory(paths::attempt(newest_there));
  disk.sync_directory(paths::kAttempts);
}

}  // namespace

int pull(const Arguments& arguments) {
  const RemoteChoice choice(arguments);
  const std::string directory = absolute_path(arguments.directory);
  require_file_system(make_run_directory(directory).get(), directory, 1);
  RemoteAccess access(directory, choice, "pulling");
  remote::Context& context = access.context();
  Disk& disk = *context.disk;
  refuse_live_run(disk);
  const remote::Survey survey = remote::survey(context, {.adopt = true});
  if (const auto copy = survey.files.lower_bound(paths::kCopies);
      copy != survey.files.end() && copy->first.starts_with(paths::kCopies)) {
    fail(ErrorCode::invalid_argument, context.rclone.label(),
         " is that of a job with storage.shared = false. `rclone copy` it to an empty directory, which "
         "`load` and `ckpt` can read");
  }
  if (survey.catalog.whole.empty() && survey.catalog.damaged.empty())
    fail(ErrorCode::not_found, context.rclone.label(), " has no checkpoint. Check the URL and the run's id");
  note_attempts(disk, survey.newest_attempt);

  List fetched;
  List mended;
  List faults;
  std::uint64_t fetched_bytes = 0;
  const auto say = [&](const std::string& line) {
    if (!arguments.json) access.say(line);
  };
  for (const std::string& pack : remote::mend(context, survey, damaged_packs(disk))) {
    mended.emplace_back(pack);
    say(cat("mended pack ", pack));
  }
  for (const CheckpointId& id : chosen_checkpoints(disk, survey.catalog, arguments)) {
    try {
      const remote::Fetched result = remote::fetch(context, survey, id);
      fetched_bytes += result.bytes;
      if (result.files > 0) (result.is_new ? fetched : mended).emplace_back(id.name());
      say(result.files == 0
              ? id.name() + " is whole here already"
              : cat(result.is_new ? "fetched " : "mended ", id.name(), ": ", format_bytes(result.bytes)));
    } catch (const CorruptCheckpoint& error) {
      faults.emplace_back(cat(id.name(), " is damaged: ", error.what()));
      std::cerr << "ckpt: " << printable(faults.back().as_string()) << '\n';
    }
  }
  if (arguments.json)
    print_json(
        Dict{{"fetched", fetched}, {"mended", mended}, {"fetched_bytes", fetched_bytes}, {"faults", faults}});
  return faults.empty() ? 0 : 1;
}

}  // namespace ckptd::cli
