#include "cli/cli.hpp"
#include "store/run_file.hpp"

namespace ckptd::cli {

int prune(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  const auto run = RunFile::read(*disk);
  if (!run && !arguments.keep_last)
    fail(ErrorCode::not_found, "the run has no run.json to say what to keep. Pass --keep-last");
  Retention retention = run ? run->retention : Retention{};
  retention.keep_last = arguments.keep_last.value_or(retention.keep_last);
  Archive archive(disk);
  auto access = arguments.dry_run ? archive.inspect() : lock_for_deleting(archive, *disk);
  remove_and_report(access, access.plan(retention), arguments);
  return 0;
}

}  // namespace ckptd::cli
