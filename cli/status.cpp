#include "cli/cli.hpp"
#include "common/socket.hpp"
#include "libclient/admin.hpp"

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

void print_run(const Value& run) {
  print_line(cat("run ", in_quotes(cell(run.at("id"))), " in ", cell(run.at("path"))));
  std::vector<std::vector<std::string>> rows{
      {"", "state",
       cat(cell(run.at("state")), run.at("writing").as_bool() ? ", writing" : "", ", attempt ",
           cell(run.at("attempt")))},
      {"", "captured step", cell(run.at("captured_step"))},
      {"", "durable step", cell(run.at("durable_step"))},
      {"", "at risk",
       cat(cell(run.at("steps_at_risk")), " steps, ", format_seconds(run.at("seconds_at_risk").as_real()))},
      {"", "next persist", next_persist(run.at("next_persist"))},
      {"", "snapshots", cat(cell(run.at("captures")), " captured, ", cell(run.at("skips")), " skipped")},
      {"", "ring", cat(cell(run.at("slots")), " slots, ", format_bytes(natural(run.at("ring_bytes"))))},
      {"", "I/O", cell(run.at("io"))}};
  if (!run.at("error").is(Kind::none)) rows.push_back({"", "error", cell(run.at("error"))});
  print_table(rows);
}

}  // namespace

int status(const Arguments& arguments) {
  const auto daemon = admin::status();
  if (!daemon) fail(ErrorCode::daemon, "no daemon listens at ", in_quotes(daemon_socket_path()));
  if (arguments.json) {
    print_json(*daemon);
    return 0;
  }
  print_line(cat("ckptd ", cell(daemon->at("version")), ", process ", cell(daemon->at("pid")), ", at ",
                 cell(daemon->at("socket"))));
  print_line(cat("rings hold ", format_bytes(natural(daemon->at("memory_reserved"))), " of ",
                 format_bytes(natural(daemon->at("memory_budget")))));
  for (const Value& run : daemon->at("runs").as_list()) {
    print_line("");
    print_run(run);
  }
  return 0;
}

}  // namespace ckptd::cli
