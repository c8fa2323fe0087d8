#pragma once

// What the verbs of `ckpt` share. Each verb returns its exit status.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "exchange/options.hpp"
#include "store/history/archive.hpp"

namespace ckptd::cli {

struct Arguments {
  std::string directory;
  std::vector<std::string> sources;
  std::vector<std::string> checkpoints;
  bool json = false;
  bool graph = false;
  bool dry_run = false;
  bool force = false;
  bool quiet = false;
  bool watch = false;
  bool all = false;
  std::string url;
  std::string run_id;
  std::optional<std::uint64_t> keep_last;
  std::string file;
  std::vector<std::string> command;
  double retry_s = 120;
  exchange::ExportOptions exporting;
  exchange::ImportOptions importing;
};

int config(const Arguments& arguments);
int cp(const Arguments& arguments);
int diff(const Arguments& arguments);
int doctor(const Arguments& arguments);
int export_files(const Arguments& arguments);
int import_files(const Arguments& arguments);
int install_units(const Arguments& arguments);
int ls(const Arguments& arguments);
int persist(const Arguments& arguments);
int pin(const Arguments& arguments);
int prune(const Arguments& arguments);
int pull(const Arguments& arguments);
int push(const Arguments& arguments);
int report_run(const Arguments& arguments);
int rm(const Arguments& arguments);
int run(const Arguments& arguments);
int runs(const Arguments& arguments);
int selftest(const Arguments& arguments);
int show(const Arguments& arguments);
int status(const Arguments& arguments);
int stop(const Arguments& arguments);
int unpin(const Arguments& arguments);
int verify(const Arguments& arguments);

// Throws when the directory is not a run.
std::shared_ptr<Disk> open_run(const std::string& directory);

// Whether the remote's checkpoints count, and what a step means that several have: the newest, or an error.
enum class Search : std::uint8_t { newest_here, newest_anywhere, exact_anywhere };
// `name` is a step, a checkpoint's name or path, "latest", "best" or "healthy".
CheckpointId find_checkpoint(Disk& disk, const std::string& name, Search search = Search::newest_here);
// Throws when it is damaged or gone.
Record record_of(Disk& disk, const CheckpointId& id);

// For what cannot be decided from one node's share of each checkpoint.
void refuse_directory_of_node(Disk& disk, std::string_view instead);
void refuse_live_run(Disk& disk);
// A run has one deleter at a time, so this throws while a job is live.
Archive::Access lock_for_deleting(Archive& archive, Disk& disk);
// Removes the checkpoints, frees their space, and reports it.
void remove_and_report(Archive::Access& access, const std::vector<CheckpointId>& ids,
                       const Arguments& arguments);

// Both escape control characters.
void print_line(const std::string& line);
void print_table(const std::vector<std::vector<std::string>>& rows);
void print_json(const Value& value);
std::string format_time(double unix_seconds);
std::string format_metrics(const Metrics& metrics);
// How far a remote is behind.
std::string format_lag(std::uint64_t checkpoints, std::uint64_t bytes, double seconds);
// Ends a report on one node's directory.
void print_note_on_other_nodes();
// "-" for none.
std::string cell(const Value& value);

}  // namespace ckptd::cli
