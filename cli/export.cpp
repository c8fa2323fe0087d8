#include "exchange/export.hpp"

#include "cli/adapter_files.hpp"
#include "cli/cli.hpp"
#include "cli/snapshot_export.hpp"
#include "cli/transfer.hpp"
#include "exchange/lineage.hpp"
#include "store/format/files.hpp"

namespace ckptd::cli {
namespace {

std::string name_steps(std::span<const Record> records) {
  std::vector<std::string> steps;
  for (const Record& record : records) steps.push_back(cat(record.id.step));
  return cat(records.size() > 1 ? "the mean of steps " : "step ", join(steps, ", "));
}

exchange::Exported write_files(Disk& disk, std::span<const Record> records, exchange::ExportOptions options) {
  options.found_config_file = find_trainer_config(disk.root(), records.back());
  Progress progress(cat("exporting step ", records.back().id.step));
  try {
    return exchange::export_checkpoints(disk, records, options, watch_transfer(progress));
  } catch (const CorruptCheckpoint&) {
    for (const Record& record : records) {
      if (disk.exists(paths::record(record.id))) continue;
      fail(ErrorCode::not_found, "checkpoint ", record.id.name(),
           " was removed while it was being exported. Pin one first, with `ckpt pin`");
    }
    throw;
  }
}

Value describe_export(std::span<const Record> records, const exchange::Exported& exported) {
  const Record& record = records.back();
  List checkpoints;
  for (const Record& each : records) checkpoints.emplace_back(each.id.name());
  List left_out;
  for (const auto& [path, what] : exported.left_out)
    left_out.emplace_back(Dict{{"path", path}, {"what", what}});
  return Dict{{"checkpoint", record.id.name()},
              {"step", record.id.step},
              {"checkpoints", std::move(checkpoints)},
              {"format", exported.format},
              {"folder", exported.folder.native()},
              {"files", List(exported.files.begin(), exported.files.end())},
              {"tensors", exported.tensors},
              {"bytes", exported.size_bytes},
              {"tied", Dict(exported.tied.begin(), exported.tied.end())},
              {"left_out", std::move(left_out)},
              {"notes", List(exported.notes.begin(), exported.notes.end())}};
}

int print_export(const Arguments& arguments, std::span<const Record> records, exchange::Exported exported) {
  const Record& record = records.back();
  if (!record.healthy) {
    exported.notes.push_back(
        cat("step ", record.id.step,
            " is unhealthy: its loss or its tensors are not finite. See --step healthy"));
  }
  if (arguments.json) {
    print_json(describe_export(records, exported));
    return 0;
  }
  const auto& files = exported.files;
  print_line(cat("exported ", name_steps(records), ", ", exported.tensors, " tensors of ",
                 format_bytes(exported.size_bytes), ", to ",
                 files.size() == 1 ? (exported.folder / files[0]).native()
                                   : cat(files.size(), " files in ", exported.folder.native())));
  for (const auto& [alias, kept] : exported.tied) print_line(cat("tied: ", alias, " is stored as ", kept));
  for (const auto& [path, what] : exported.left_out) print_line(cat("left out: ", path, " (", what, ')'));
  for (const std::string& note : exported.notes) print_line("note: " + note);
  return 0;
}

}  // namespace

int export_files(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  std::string name = arguments.checkpoints.empty() ? "latest" : arguments.checkpoints[0];
  const auto& average = arguments.exporting.average;
  if (name == "newest") {
    if (average)
      fail(ErrorCode::invalid_argument,
           "--average takes the mean of checkpoints, so it cannot end at --step newest. Use --step latest");
    if (auto snapshot = export_snapshot(*disk, arguments.exporting))
      return print_export(arguments, {&snapshot->record, 1}, std::move(snapshot->exported));
    name = "latest";
  }
  const CheckpointId id = find_checkpoint(*disk, name);
  const auto [records, notes] =
      average ? exchange::lineage_of(*disk, id, *average) : exchange::Lineage{{record_of(*disk, id)}};
  exchange::Exported exported = write_files(*disk, records, arguments.exporting);
  exported.notes.insert(exported.notes.end(), notes.begin(), notes.end());
  return print_export(arguments, records, std::move(exported));
}

}  // namespace ckptd::cli
