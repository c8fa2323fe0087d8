#include <algorithm>
#include <cctype>
#include <fstream>

#include "cli/cli.hpp"
#include "cli/report/views.hpp"

namespace ckptd::cli {
namespace {

void print_report_table(story::Table rows) {
  if (rows.size() < 2) return;
  for (std::string& heading : rows[0])
    std::ranges::transform(heading, heading.begin(),
                           [](unsigned char letter) { return std::toupper(letter); });
  print_line("");
  print_table(rows);
}

void print_story(const story::Story& run) {
  print_line(cat(run.id.empty() ? run.path : run.id, ": ", story::describe_run(run)));
  print_line("");
  story::Table figures;
  for (const auto& [name, value, details] : story::headline_figures(run))
    figures.push_back({name, value, join(details, "; ")});
  print_table(figures);
  print_report_table(story::attempts_table(run));
  print_report_table(story::ranks_table(run));
  print_report_table(story::events_table(run));
  if (!run.notes.empty()) print_line("");
  for (const std::string& note : run.notes) print_line("note: " + note);
}

void write_page(const std::string& path, const std::string& page) {
  std::ofstream file(path, std::ios::binary);
  file << page;
  file.close();
  if (!file) fail_errno("cannot write ", in_quotes(path));
}

}  // namespace

int report_run(const Arguments& arguments) {
  const story::Story run = story::read_story(*open_run(arguments.directory));
  if (!arguments.file.empty()) write_page(arguments.file, story::to_page(run));
  if (arguments.json) {
    print_json(story::to_value(run));
    return 0;
  }
  print_story(run);
  if (arguments.file.empty()) return 0;
  print_line("");
  print_line("wrote " + arguments.file);
  return 0;
}

}  // namespace ckptd::cli
