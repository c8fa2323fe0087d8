#include <algorithm>
#include <array>
#include <ctime>
#include <iostream>

#include "cli/cli.hpp"
#include "cli/width.hpp"
#include "common/state/json.hpp"
#include "common/state/tree.hpp"

namespace ckptd::cli {

void print_line(const std::string& line) { std::cout << printable(line) << '\n'; }
void print_json(const Value& value) { std::cout << to_json(value, 2) << '\n'; }

void print_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(printable(row[i])));
  }
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) line += padded(printable(row[i]), widths[i] + 2);
    print_line(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

std::string format_time(double unix_seconds) {
  const auto seconds = static_cast<std::time_t>(std::clamp(unix_seconds, 0.0, 1e12));
  std::tm local{};
  std::array<char, 32> text{};
  if (::localtime_r(&seconds, &local) != nullptr) std::strftime(text.data(), text.size(), "%F %T", &local);
  return text.data();
}

std::string format_metrics(const Metrics& metrics) {
  std::vector<std::string> parts;
  const Value values = metrics_to_value(metrics);
  for (const auto& [name, value] : values.as_dict())
    parts.push_back(cat(name.as_string(), '=', value_text(value)));
  return join(parts, " ");
}

std::string format_lag(std::uint64_t checkpoints, std::uint64_t bytes, double seconds) {
  if (checkpoints == 0) return "up to date";
  return cat(checkpoints, checkpoints == 1 ? " checkpoint" : " checkpoints", " to upload, ",
             format_bytes(bytes), ", ", format_seconds(std::max(0.0, seconds)), " behind");
}

std::string cell(const Value& value) { return value.is(Value::Kind::none) ? "-" : value_text(value); }

void print_note_on_other_nodes() {
  print_line(
      "This is one node's directory, and the other ranks' parts are on other nodes. `ckpt cp DIRECTORY... "
      "DESTINATION` joins them.");
}

}  // namespace ckptd::cli
