#include "daemon/server/metrics.hpp"

#include <array>
#include <map>
#include <set>

#include "common/os/text.hpp"
#include "common/state/json.hpp"

namespace ckptd {
namespace {

struct Series {
  const char* name;  // that of a counter ends in _total
  const char* key;   // in the status
  const char* help;
};

constexpr std::array kOfDaemon{
    Series{"memory_budget_bytes", "memory_budget", "The most that all rings may hold."},
    Series{"memory_reserved_bytes", "memory_reserved", "What all rings hold or have been promised."},
    Series{"command_failures_total", "command_failures",
           "on_commit commands that failed, timed out or were dropped."}};

constexpr std::array kOfRun{
    Series{"stall_seconds", "stall_seconds", "How long a save holds up the trainer, smoothed."},
    Series{"captures_total", "captures", "Snapshots taken."},
    Series{"skips_total", "skips", "Snapshots skipped because no slot was free."},
    Series{"writes_total", "writes", "Checkpoints committed."},
    Series{"write_failures_total", "write_failures", "Writes that failed, retries included."},
    Series{"scrub_faults_total", "scrub_faults", "Damaged files that the scrub has found."},
    Series{"raw_bytes_total", "raw_bytes", "The size of the states that were committed."},
    Series{"written_bytes_total", "written_bytes", "What they took on disk."},
    Series{"write_seconds_total", "write_seconds", "The time that their writes took."},
    Series{"write_rate_bytes_per_second", "write_rate", "The last write's bytes on disk, over its time."},
    Series{"ring_bytes", "ring_bytes", "The ring's memory."},
    Series{"captured_step", "captured_step", "The newest step in memory."},
    Series{"durable_step", "durable_step", "The newest step on disk."},
    Series{"survives_node_step", "survives_node_step",
           "The newest step that would survive the loss of this node."},
    Series{"peer_sent_bytes_total", "peer_sent_bytes", "What the rank has sent to other ranks."},
    Series{"durable_age_seconds", "durable_age", "The time since the newest durable snapshot was captured."},
    Series{"at_risk_seconds", "seconds_at_risk", "The training that is only in memory."}};

constexpr std::array kOfRemote{
    Series{"remote_step", "step", "The newest step on the remote."},
    Series{"remote_lag_seconds", "lag_seconds",
           "The age of the oldest checkpoint that waits for its upload."},
    Series{"remote_backlog_checkpoints", "backlog", "Checkpoints that wait for their upload."},
    Series{"remote_backlog_bytes", "backlog_bytes", "What the remote lacks of them."},
    Series{"remote_uploads_total", "uploads", "Checkpoints uploaded."},
    Series{"remote_uploaded_bytes_total", "uploaded_bytes", "What rclone has sent, retries included."},
    Series{"remote_failures_total", "failures", "Tries to bring the remote up to date that failed."},
    Series{"remote_dropped_total", "dropped",
           "Checkpoints that local retention removed before their upload."}};

std::string label_value(const std::string& text) {
  std::string out = "\"";
  for (const char byte : printable(text)) out += cat(byte == '"' || byte == '\\' ? "\\" : "", byte);
  return out + '"';
}

std::string heading(const Series& metric) {
  return cat("# HELP ckptd_", metric.name, ' ', metric.help, "\n# TYPE ckptd_", metric.name,
             std::string_view(metric.name).ends_with("_total") ? " counter\n" : " gauge\n");
}

std::string sample(const Series& metric, const std::string& labels, const Value& source) {
  const Value* value = source.find(metric.key);
  if (value == nullptr || value->is(Value::Kind::none)) return {};
  return cat("ckptd_", metric.name, labels, ' ', to_json(*value), '\n');
}

}  // namespace

std::string prometheus_text(const Value& status, double wall_s) {
  std::string text;
  for (const Series& metric : kOfDaemon) text += heading(metric) + sample(metric, "", status);

  // A run that was deleted and begun again has the same labels as the ring that is left of the old one.
  // Prometheus allows each series only once, so one of them is chosen.
  std::map<std::string, Value> runs;
  for (const Value& run : status.at("runs").as_list()) {
    Value& shown =
        runs[cat("{run=", label_value(run.at("id").as_string()), ",path=",
                 label_value(run.at("path").as_string()), ",rank=\"", run.at("rank").as_int(), "\"}")];
    if (!shown.is(Value::Kind::none) && run.at("state").as_string() != "running") continue;
    shown = run;
    if (const Value& time = run.at("durable_time"); !time.is(Value::Kind::none))
      shown["durable_age"] = std::max(0.0, wall_s - time.as_real());
  }
  for (const Series& metric : kOfRun) {
    text += heading(metric);
    for (const auto& [labels, run] : runs) text += sample(metric, labels, run);
  }
  for (const Series& metric : kOfRemote) {
    text += heading(metric);
    for (const auto& [labels, run] : runs) {
      if (!run.at("remote").is(Value::Kind::none)) text += sample(metric, labels, run.at("remote"));
    }
  }
  return text;
}

std::string status_line(const Value& status) {
  std::set<std::string> running;
  std::set<std::string> writing;
  std::string error;
  for (const Value& run : status.at("runs").as_list()) {
    if (run.at("state").as_string() == "running") running.insert(run.at("path").as_string());
    if (run.at("writing").as_bool()) writing.insert(run.at("path").as_string());
    if (const Value& remote = run.at("remote");
        error.empty() && !remote.is(Value::Kind::none) && !remote.at("error").is(Value::Kind::none))
      error = "; " + remote.at("error").as_string();
    if (!run.at("error").is(Value::Kind::none)) error = "; " + run.at("error").as_string();
  }
  if (const Value& reload = status.at("config_error"); !reload.is(Value::Kind::none))
    error += "; the last reload failed: " + reload.as_string();
  return cat(running.size(), " running, ", writing.size(), " writing; rings hold ",
             format_bytes(status.at("memory_reserved").as_int()), " of ",
             format_bytes(status.at("memory_budget").as_int()), error);
}

}  // namespace ckptd
