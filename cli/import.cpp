#include "exchange/import.hpp"

#include <iostream>
#include <sstream>

#include "cli/cli.hpp"
#include "cli/transfer.hpp"
#include "common/state/json.hpp"

namespace ckptd::cli {
namespace {

exchange::Source open_source(const std::string& path) {
  if (path != "-") return exchange::discover_source(path);
  std::ostringstream description;  // from the Python package
  description << std::cin.rdbuf();
  return exchange::described_source(description.view());
}

}  // namespace

int import_files(const Arguments& arguments) {
  exchange::Source source = open_source(arguments.file);
  const exchange::Imported imported = [&] {
    Progress progress("importing");
    return exchange::import_source(arguments.directory, source, arguments.importing,
                                   watch_transfer(progress));
  }();
  const CheckpointInfo& info = imported.info;
  if (arguments.json) {
    print_json(Dict{{"checkpoint", info.path.filename().native()},
                    {"format", source.format},
                    {"tensors", imported.tensors},
                    {"under", imported.under},
                    {"tied", Dict(imported.tied.begin(), imported.tied.end())},
                    {"notes", List(source.notes.begin(), source.notes.end())},
                    {"info", info_to_value(info)}});
    return 0;
  }
  print_line(cat("imported ", imported.tensors, " tensors of ", format_bytes(info.raw_bytes),
                 imported.under.empty() ? "" : " under " + in_quotes(imported.under), " as step ", info.step,
                 " (checkpoint ", info.path.filename().native(), ')'));
  for (const auto& [alias, first] : imported.tied) print_line(cat("tied: ", alias, " is ", first));
  for (const std::string& note : source.notes) print_line("note: " + note);
  return 0;
}

}  // namespace ckptd::cli
