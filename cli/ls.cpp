#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>

#include "cli/cli.hpp"
#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "remote/address.hpp"
#include "remote/backlog.hpp"
#include "store/format/shares.hpp"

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
  const double range = high / 2 - low / 2;  // halved, so that the difference cannot overflow
  for (std::size_t i = 0; i < width; ++i) {
    const double loss = losses[i * (losses.size() - 1) / (width - 1)];
    const double height = range > 0 ? (loss / 2 - low / 2) / range : 0;
    line += std::isfinite(loss) ? kBars.at(std::lround(height * (kBars.size() - 1))) : "!";
  }
  print_line("");
  print_line(cat("loss  ", losses.front(), ' ', line, ' ', losses.back()));
}

// As of the last time that the remote was listed.
class RemoteView {
 public:
  RemoteView(Catalog listed, const History& local)
      : catalog(std::move(listed)), backlog_(remote::Backlog::of(local.entries, catalog)) {
    for (const auto& [id, entry] : local.entries) here_.insert(id);
  }

  [[nodiscard]] std::string state_of(const CheckpointId& id) const {
    if (catalog.whole.contains(id)) return here_.contains(id) ? "uploaded" : "only";
    return backlog_.waiting.contains(id) ? "waiting" : "skipped";
  }

  void print_summary() const {
    print_line("");
    print_line(
        cat("remote  ", remote::run_url(catalog.url, catalog.run_id), ": ",
            format_lag(backlog_.waiting.size(), backlog_.bytes, wall_seconds() - backlog_.oldest_time)));
  }

  Catalog catalog;

 private:
  remote::Backlog backlog_;
  std::set<CheckpointId> here_;
};

}  // namespace

int ls(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  History history = read_history_of_node(*disk);
  const bool is_of_node = holds_shares(*disk);
  std::optional<RemoteView> view;
  if (auto catalog = is_of_node ? std::nullopt : Catalog::read(*disk)) {
    view.emplace(std::move(*catalog), history);
    history.entries = with_remote(std::move(history.entries), view->catalog);
    for (const auto& [id, fault] : view->catalog.damaged) {
      if (!history.entries.contains(id)) history.damaged.emplace(id, fault);
    }
  }
  List infos;
  std::vector<std::vector<std::string>> rows{
      {"CHECKPOINT", "STEP", "TIME", "REASON", "RAW", "WRITTEN", "FLAGS", "METRICS"}};
  if (view) rows[0].insert(rows[0].end() - 2, "REMOTE");
  if (is_of_node) rows[0].insert(rows[0].end() - 2, {"RANKS HERE", "ELSEWHERE"});
  for (const auto& [id, entry] : history.entries) {
    const Record& record = entry.record;
    const RankSet here = is_of_node && !history.damaged.contains(id)
                             ? StoredParts::around(*disk, record).ranks()
                             : record.ranks();
    const RankSet elsewhere = here.missing(record.size_of_job());
    if (arguments.json) {
      infos.push_back(info_to_value(record.info(disk->root(), entry.marks)));
      if (view) infos.back()["remote"] = view->state_of(id);
      if (is_of_node) infos.back()["ranks_here"] = list_of(here.list());
      if (is_of_node) infos.back()["ranks_elsewhere"] = list_of(elsewhere.list());
    } else {
      rows.push_back({id.name(), cat(id.step), format_time(record.time), record.reason,
                      format_bytes(record.raw_bytes), format_bytes(record.written_bytes), flags_of(entry),
                      format_metrics(record.metrics)});
      if (view) rows.back().insert(rows.back().end() - 2, view->state_of(id));
      if (is_of_node)
        rows.back().insert(rows.back().end() - 2, {here.text(), elsewhere.empty() ? "-" : elsewhere.text()});
    }
  }
  arguments.json ? print_json(std::move(infos)) : print_table(rows);
  if (!arguments.json) print_losses(history);
  if (!arguments.json && view) view->print_summary();
  if (!arguments.json && is_of_node) print_note_on_other_nodes();
  for (const auto& [id, fault] : history.damaged)
    std::cerr << "ckpt: " << id.name() << " is damaged: " << fault << '\n';
  return history.damaged.empty() ? 0 : 1;
}

}  // namespace ckptd::cli
