#include "exchange/export.hpp"

#include "cli/cli.hpp"
#include "cli/transfer.hpp"
#include "store/format/files.hpp"

namespace ckptd::cli {
namespace {

exchange::Exported write_files(Disk& disk, const Record& record, const exchange::ExportOptions& options) {
  Progress progress(cat("exporting step ", record.id.step));
  try {
    return exchange::export_checkpoint(disk, record, options, watch_transfer(progress));
  } catch (const CorruptCheckpoint&) {
    if (disk.exists(paths::record(record.id))) throw;
    fail(ErrorCode::not_found, "checkpoint ", record.id.name(),
         " was removed while it was being exported. Pin one first, with `ckpt pin`");
  }
}

Value report(const Record& record, const exchange::Exported& exported) {
  List left_out;
  for (const auto& [path, what] : exported.left_out)
    left_out.emplace_back(Dict{{"path", path}, {"what", what}});
  return Dict{{"checkpoint", record.id.name()},
              {"step", record.id.step},
              {"format", exported.format},
              {"folder", exported.folder.native()},
              {"files", List(exported.files.begin(), exported.files.end())},
              {"tensors", exported.tensors},
              {"bytes", exported.size_bytes},
              {"tied", Dict(exported.tied.begin(), exported.tied.end())},
              {"left_out", std::move(left_out)},
              {"notes", List(exported.notes.begin(), exported.notes.end())}};
}

}  // namespace

int export_files(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  const std::string name = arguments.checkpoints.empty() ? "latest" : arguments.checkpoints[0];
  const Record record = record_of(*disk, find_checkpoint(*disk, name));
  exchange::Exported exported = write_files(*disk, record, arguments.exporting);
  if (!record.healthy) {
    exported.notes.push_back(
        cat("step ", record.id.step,
            " is unhealthy: its loss or its tensors are not finite. See --step healthy"));
  }
  if (arguments.json) {
    print_json(report(record, exported));
    return 0;
  }
  const auto& files = exported.files;
  print_line(cat("exported step ", record.id.step, ", ", exported.tensors, " tensors of ",
                 format_bytes(exported.size_bytes), ", to ",
                 files.size() == 1 ? (exported.folder / files[0]).native()
                                   : cat(files.size(), " files in ", exported.folder.native())));
  for (const auto& [alias, kept] : exported.tied) print_line(cat("tied: ", alias, " is stored as ", kept));
  for (const auto& [path, what] : exported.left_out) print_line(cat("left out: ", path, " (", what, ')'));
  for (const std::string& note : exported.notes) print_line("note: " + note);
  return 0;
}

}  // namespace ckptd::cli
