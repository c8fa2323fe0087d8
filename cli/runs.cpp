#include <algorithm>
#include <filesystem>
#include <iostream>

#include "cli/cli.hpp"
#include "common/os/system.hpp"
#include "libclient/session/opening.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"
#include "store/format/run_path.hpp"

namespace ckptd::cli {
namespace {

namespace fs = std::filesystem;

void find_runs(const fs::path& directory, std::vector<fs::path>& found) {
  std::error_code unreadable;
  const auto has = [&](const char* name) { return fs::exists(directory / name, unreadable); };
  // Other tools also keep a run.json beside a folder of checkpoints.
  const bool is_run = has(paths::kRun)
                          ? has(paths::kPacks) || has(paths::kAttempts)
                          : has(paths::kPacks) && has(paths::kCheckpoints) && !has(kUnfinishedCopy);
  if (is_run) found.push_back(directory);
  for (const auto& entry : fs::directory_iterator(directory, unreadable)) {
    const bool own =
        is_run && (entry.path().filename() == paths::kCheckpoints ||
                   entry.path().filename() == paths::kAttempts || entry.path().filename() == paths::kCopies);
    if (!own && entry.is_directory(unreadable) && !entry.is_symlink(unreadable))
      find_runs(entry.path(), found);
  }
}

const char* state_of(Disk& disk, const RunFile& run) {
  if (live_attempt(disk, wall_seconds())) return "running";
  if (run.finished_at) return "finished";
  const auto last = Attempt::read(disk, newest_attempt(disk));
  return !last || last->state == Attempt::State::closed ? "stopped" : "crashed";
}

Value summarize(const fs::path& directory) {
  const auto disk = open_disk(directory);
  const RunFile run = RunFile::read(*disk).value_or(RunFile{});
  const auto entries = History::read(*disk).entries;
  const Ranking& ranking = run.retention.ranking;
  Value best;
  if (const auto order = ranked(entries, ranking); !order.empty()) {
    best = Dict{{"metric", ranking.metric},
                {"value", metric_mean(entries.at(order[0]).record.metrics, ranking.metric).value_or(0)},
                {"step", order[0].step}};
  }
  return Dict{{"id", run.id},
              {"path", directory.string()},
              {"state", state_of(*disk, run)},
              {"last_step", entries.empty() ? Value() : entries.rbegin()->first.step},
              {"best", best},
              {"checkpoints", entries.size()},
              {"bytes", pack_bytes(entries)}};
}

}  // namespace

int runs(const Arguments& arguments) {
  const fs::path root = open_disk(absolute_path(arguments.directory))->root();
  std::vector<fs::path> found;
  find_runs(root, found);
  if (found.empty()) check_run_path(root);
  std::sort(found.begin(), found.end());
  List summaries;
  std::vector<std::vector<std::string>> rows{{"RUN", "STATE", "LAST STEP", "BEST", "CHECKPOINTS", "SIZE"}};
  for (const fs::path& directory : found) {
    try {
      const Value& run = summaries.emplace_back(summarize(directory));
      const Value& best = run.at("best");
      rows.push_back({directory.lexically_relative(root), cell(run.at("state")), cell(run.at("last_step")),
                      best.is(Value::Kind::none) ? "-"
                                                 : cat(cell(best.at("metric")), '=', cell(best.at("value")),
                                                       " at ", cell(best.at("step"))),
                      cell(run.at("checkpoints")), format_bytes(natural(run.at("bytes")))});
    } catch (const Error& error) {
      std::cerr << "ckpt: " << error.what() << '\n';
    }
  }
  arguments.json ? print_json(summaries) : print_table(rows);
  return summaries.size() == found.size() ? 0 : 1;
}

}  // namespace ckptd::cli
