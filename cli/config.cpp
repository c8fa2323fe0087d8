#include "daemon/core/base/config.hpp"

#include "cli/cli.hpp"
#include "cli/width.hpp"
#include "common/os/system.hpp"
#include "common/state/json.hpp"

namespace ckptd::cli {
namespace {

std::string toml_string(const std::string& text) {
  std::string out = "\"";
  for (const char byte : text) {
    if (static_cast<unsigned char>(byte) < ' ' || byte == '\x7f') {
      out += "\\u" + format_hex(static_cast<unsigned char>(byte)).substr(12);
    } else {
      out += cat(byte == '"' || byte == '\\' ? "\\" : "", byte);
    }
  }
  return out + '"';
}

std::string toml_of(const Value& value) {
  std::vector<std::string> parts;
  switch (value.kind()) {
    case Value::Kind::list:
      for (const Value& item : value.as_list()) parts.push_back(toml_of(item));
      return cat('[', join(parts, ", "), ']');
    case Value::Kind::dict:
      for (const auto& [key, item] : value.as_dict())
        parts.push_back(cat(key.as_string(), " = ", toml_of(item)));
      return cat("{ ", join(parts, ", "), " }");
    case Value::Kind::string:
      return toml_string(value.as_string());
    default:
      return to_json(value);
  }
}

void print_toml(const std::vector<ConfigEntry>& entries) {
  constexpr std::size_t kCommentColumn = 36;
  std::string table;
  for (const auto& [key, value, origin] : entries) {
    const std::size_t dot = key.find('.');
    if (key.substr(0, dot) != table) {
      if (!table.empty()) print_line("");
      table = key.substr(0, dot);
      print_line(cat('[', table, ']'));
    }
    const std::string line =
        padded(printable(cat(key.substr(dot + 1), " = ", toml_of(value))), kCommentColumn);
    print_line(cat(line, "  # ", origin.empty() ? "built-in" : origin));
  }
}

}  // namespace

int config(const Arguments& arguments) {
  std::vector<std::string> files = daemon_config_files(environment("CKPTD_CONFIG"));
  if (!arguments.file.empty()) files.push_back(arguments.file);
  const std::vector<ConfigEntry> entries = describe_config(load_config(files));
  if (arguments.quiet) return 0;
  Dict described;
  for (const auto& [key, value, origin] : entries)
    described.emplace_back(key, Dict{{"value", value}, {"origin", origin.empty() ? "built-in" : origin}});
  arguments.json ? print_json(described) : print_toml(entries);
  return 0;
}

}  // namespace ckptd::cli
