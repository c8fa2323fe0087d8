#include <iostream>

#include "cli/cli.hpp"
#include "common/ipc/socket.hpp"
#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "libclient/session/admin.hpp"

namespace ckptd::cli {
namespace {

using Kind = Value::Kind;

std::string next_persist(const Value& next) {
  if (next.is(Kind::none)) return "none is due";
  std::vector<std::string> when;
  if (!next.at("at_step").is(Kind::none)) when.push_back("at step " + cell(next.at("at_step")));
  if (const Value& seconds = next.at("in_seconds"); !seconds.is(Kind::none)) {
    when.push_back(seconds.as_real() > 0 ? "in " + format_seconds(seconds.as_real()) : "now");
  }
  return cat(join(when, " or "), " (", cell(next.at("why")), ")");
}

std::string describe_ring(const Value& run) {
  const Value& mode = run.at("ring_mode");
  const std::string size = format_bytes(natural(run.at("ring_bytes")));
  if (cell(mode) == "streaming") return cat("none: checkpoints stream through a window of ", size);
  return cat(cell(run.at("slots")), run.at("slots").as_int() == 1 ? " slot, " : " slots, ", size);
}

void print_run(const Value& run) {
  print_line(cat("run ", in_quotes(cell(run.at("id"))), " in ", cell(run.at("path")),
                 run.at("world_size").as_int() > 1
                     ? cat(", rank ", cell(run.at("rank")), " of ", cell(run.at("world_size")))
                     : ""));
  std::vector<std::vector<std::string>> rows{
      {"", "state",
       cat(cell(run.at("state")), run.at("writing").as_bool() ? ", writing" : "", ", attempt ",
           cell(run.at("attempt")))},
      {"", "captured step", cell(run.at("captured_step"))},
      {"", "durable step", cell(run.at("durable_step"))},
      {"", "survives this node",
       run.at("survives_node_step").is(Kind::none) ? "nothing"
                                                   : "step " + cell(run.at("survives_node_step"))},
      {"", "at risk",
       cat(cell(run.at("steps_at_risk")), " steps, ", format_seconds(run.at("seconds_at_risk").as_real()))},
      {"", "next persist", next_persist(run.at("next_persist"))},
      {"", "snapshots", cat(cell(run.at("captures")), " captured, ", cell(run.at("skips")), " skipped")},
      {"", "ring", describe_ring(run)}};
  if (const Value& cost = run.at("crash_cost"); !cost.is(Kind::none))
    rows.push_back({"", "a crash costs", cell(cost)});
  if (const Value& why = run.at("ring_shortage"); !why.is(Kind::none))
    rows.push_back({"", "short of memory", cell(why)});
  rows.push_back({"", "I/O", cell(run.at("io"))});
  if (!run.at("error").is(Kind::none)) rows.push_back({"", "error", cell(run.at("error"))});
  if (const Value& remote = run.at("remote"); !remote.is(Kind::none)) {
    rows.push_back({"", "remote", cell(remote.at("url"))});
    rows.push_back({"", "remote step",
                    cat(cell(remote.at("step")), " (",
                        format_lag(natural(remote.at("backlog")), natural(remote.at("backlog_bytes")),
                                   remote.at("lag_seconds").as_real()),
                        ")")});
    if (!remote.at("error").is(Kind::none)) rows.push_back({"", "remote error", cell(remote.at("error"))});
  }
  print_table(rows);
}

void print_copies(const List& copies) {
  print_line("");
  print_line("copies kept for other nodes");
  std::vector<std::vector<std::string>> rows{{"", "RUN", "RANK", "IN MEMORY", "ON DISK", "RING", "ERROR"}};
  for (const Value& copy : copies) {
    rows.push_back({"", cell(copy.at("id")), cell(copy.at("rank")), cell(copy.at("captured_step")),
                    cell(copy.at("durable_step")), format_bytes(natural(copy.at("ring_bytes"))),
                    cell(copy.at("error"))});
  }
  print_table(rows);
}

void print_daemon(const Value& daemon) {
  print_line(cat("ckptd ", cell(daemon.at("version")), ", process ", cell(daemon.at("pid")), ", at ",
                 cell(daemon.at("socket"))));
  print_line(cat("rings hold ", format_bytes(natural(daemon.at("memory_reserved"))), " of ",
                 format_bytes(natural(daemon.at("memory_budget"))),
                 daemon.at("descriptor_store").as_bool() ? ", and systemd keeps them over a restart" : ""));
  if (const std::string& job = daemon.at("dies_with").as_string(); !job.empty())
    print_line(cat("the daemon and its rings will not outlive ", job,
                   ". Under `ckpt run`, the last snapshot reaches the disk first"));
  if (const Value& error = daemon.at("config_error"); !error.is(Kind::none))
    print_line("the last reload failed, so the older config holds: " + cell(error));
  for (const Value& run : daemon.at("runs").as_list()) {
    print_line("");
    print_run(run);
  }
  if (!daemon.at("peer_copies").as_list().empty()) print_copies(daemon.at("peer_copies").as_list());
}

Value ask_daemon() {
  auto daemon = admin::status();
  if (!daemon) fail(ErrorCode::daemon, "no daemon listens at ", in_quotes(daemon_socket_path()));
  return std::move(*daemon);
}

// Shows the status every second, also while no daemon runs.
void watch(bool json) {
  const bool redraws = !json && ::isatty(STDOUT_FILENO) == 1;
  for (; std::cout.flush(); ::sleep(1)) {
    Value daemon;
    try {
      daemon = ask_daemon();
    } catch (const Error& error) {
      daemon["error"] = error.what();
    }
    if (redraws) std::cout << "\x1b[H\x1b[J";
    if (json) {
      print_line(to_json(daemon));
      continue;
    }
    print_line(format_time(wall_seconds()));
    daemon.find("error") != nullptr ? print_line(cell(daemon.at("error"))) : print_daemon(daemon);
    print_line("");
  }
}

}  // namespace

int status(const Arguments& arguments) {
  if (arguments.watch) {
    watch(arguments.json);
  } else {
    arguments.json ? print_json(ask_daemon()) : print_daemon(ask_daemon());
  }
  return 0;
}

}  // namespace ckptd::cli
