#include "cli/cli.hpp"
#include "common/os/system.hpp"
#include "remote/backlog.hpp"
#include "store/format/attempt.hpp"
#include "store/format/run_file.hpp"

namespace ckptd::cli {

int prune(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  refuse_directory_of_node(*disk,
                           "Only the job knows which checkpoints are whole, so it applies retention itself. "
                           "`ckpt rm` removes what you name");
  const auto run = RunFile::read(*disk);
  if (!run && !arguments.keep_last)
    fail(ErrorCode::not_found, "the run has no run.json to say what to keep. Pass --keep-last");
  Retention retention = run ? run->retention : Retention{};
  retention.keep_last = arguments.keep_last.value_or(retention.keep_last);
  const bool drains = is_draining(*disk, wall_seconds());
  Archive archive(disk, drains);
  auto access = arguments.dry_run ? archive.inspect()
                : drains          ? archive.lock(60)
                                  : lock_for_deleting(archive, *disk);
  auto removals = access.plan(retention);
  const std::size_t planned = removals.size();
  if (const auto catalog = Catalog::read(*disk))
    remote::Backlog::of(access.history().entries, *catalog).defer_removals(removals, catalog->max_backlog);
  remove_and_report(access, removals, arguments);
  if (removals.size() < planned && !arguments.json)
    print_line(cat(planned - removals.size(), " more stay until they are uploaded. `ckpt push` does that"));
  return 0;
}

}  // namespace ckptd::cli
