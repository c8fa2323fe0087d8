#include <algorithm>
#include <array>
#include <cmath>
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

// One bar for each checkpoint's loss, or for evenly spaced ones in a long history.
void print_losses(const History& history) {
  constexpr std::array kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr std::size_t kWidth = 60;
  std::vector<double> losses;
  double low = HUGE_VAL;
  double high = -HUGE_VAL;
  for (const auto& [id, entry] : history.entries) {
    const auto loss = metric_mean(entry.record.metrics, "loss");
    if (loss) losses.push_back(*loss);
    if (!loss || !std::isfinite(*loss)) continue;
    low = std::min(low, *loss);
    high = std::max(high, *loss);
  }
  if (losses.size() < 2) return;
  std::string line;
  const std::size_t width = std::min(losses.size(), kWidth);
  const double range = high / 2 - low / 2;  // halves cannot overflow
  for (std::size_t i = 0; i < width; ++i) {
    const double loss = losses[i * (losses.size() - 1) / (width - 1)];
    const double height = range > 0 ? (loss / 2 - low / 2) / range : 0;
    line += std::isfinite(loss) ? kBars.at(std::lround(height * (kBars.size() - 1))) : "!";
  }
  print_line("");
  print_line(cat("loss  ", losses.front(), ' ', line, ' ', losses.back()));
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
  if (!arguments.json) print_losses(history);
  for (const auto& [id, fault] : history.damaged)
    std::cerr << "ckpt: " << id.name() << " is damaged: " << fault << '\n';
  return history.damaged.empty() ? 0 : 1;
}

}  // namespace ckptd::cli
