#include <iostream>

#include "cli/cli.hpp"
#include "common/json.hpp"

namespace ckptd::cli {
namespace {

std::string flags_of(const Entry& entry) {
  std::vector<std::string> flags;
  if (entry.temporary()) flags.emplace_back(entry.protect() ? "protected" : "temporary");
  if (entry.marks.pinned) flags.emplace_back("pinned");
  if (!entry.record.healthy) flags.emplace_back("unhealthy");
  return join(flags, ",");
}

}  // namespace

int ls(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  const History history = History::read(*disk);
  List infos;
  std::vector<std::vector<std::string>> rows{
      {"CHECKPOINT", "STEP", "TIME", "REASON", "RAW", "WRITTEN", "FLAGS", "METRICS"}};
  for (const auto& [id, entry] : history.entries) {
    const Record& record = entry.record;
    if (arguments.json) {
      infos.push_back(info_to_value(record.info(disk->root(), entry.marks)));
    } else {
      rows.push_back({id.name(), cat(id.step), format_time(record.time), record.reason,
                      format_bytes(record.raw_bytes), format_bytes(record.written_bytes), flags_of(entry),
                      format_metrics(record.metrics)});
    }
  }
  arguments.json ? print_json(std::move(infos)) : print_table(rows);
  for (const auto& [id, fault] : history.damaged)
    std::cerr << "ckpt: " << id.name() << " is damaged: " << fault << '\n';
  return history.damaged.empty() ? 0 : 1;
}

}  // namespace ckptd::cli
