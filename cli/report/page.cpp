#include <algorithm>

#include "cli/cli.hpp"
#include "cli/report/views.hpp"
#include "common/os/system.hpp"

namespace ckptd::cli::story {
namespace {

// The policy keeps a browser from running or fetching anything, whatever the page holds.
constexpr std::string_view kPageHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<style>
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --text: #1b2028; --dim: #59626f; --rule: #e1e4e9;
  --useful: #2563c9; --lost: #8b94a1; --stall: #0e8a74; --restart: #cf3535; --alarm: #b87400; --rollback: #8a3fd1 }
@media (prefers-color-scheme: dark) {
  :root { --page: #111418; --card: #1a1e24; --text: #e6e9ed; --dim: #9ba5b2; --rule: #2d333c;
    --useful: #6aa5ff; --lost: #7d8794; --stall: #3cc7ab; --restart: #ff6f6f; --alarm: #f2b441; --rollback: #c493ff }
}
body { margin: 0 auto; padding: 24px 20px; max-width: 1120px; background: var(--page); color: var(--text);
  font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 24px }
h2 { margin: 0 0 10px; font-size: 16px }
p, ul { margin: 4px 0 }
header p, footer, dt, small, th, .legend, .hint { color: var(--dim) }
section, dl div { background: var(--card); border: 1px solid var(--rule); border-radius: 8px; padding: 14px 18px }
section, dl, footer { margin: 14px 0 0 }
dl { display: grid; gap: 14px; grid-template-columns: repeat(auto-fit, minmax(170px, 1fr)) }
dd { margin: 0 }
dd b { display: block; font-size: 26px; font-weight: 600 }
small { display: block; font-size: 13px }
.scroll { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 5px 14px 5px 0; text-align: left; vertical-align: top; white-space: nowrap }
th { font-weight: 500 }
td { border-top: 1px solid var(--rule) }
#events td:last-child { width: 100%; min-width: 280px; white-space: normal }
#attempts :is(th, td):nth-child(n+6), #ranks :is(th, td):nth-child(n+2) { text-align: right }
.useful { --own: var(--useful) } .lost { --own: var(--lost) } .stall, .checkpoint { --own: var(--stall) }
.restart, .crash, .nonfinite { --own: var(--restart) } .alarm { --own: var(--alarm) } .rollback { --own: var(--rollback) }
.beyond { --own: var(--dim) }
.bar { display: flex; gap: 2px; height: 16px; border-radius: 4px; overflow: hidden }
.bar i { min-width: 2px; background: var(--own) }
.legend { display: flex; flex-wrap: wrap; gap: 4px 20px; margin: 10px 0 0; padding: 0; list-style: none; font-size: 13px }
.legend b { color: var(--text); font-weight: 600 }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px; background: var(--own) }
.legend svg { width: 16px; height: 16px; margin-right: 5px; vertical-align: -3px }
#loss h2 { display: inline; margin-right: 16px }
#loss label { margin: 0 12px 0 3px; cursor: pointer }
.chart { display: none; width: 100%; min-width: 760px; margin-top: 8px }
#by-step:checked ~ .legend li:has(.gap) { display: none }
#by-time:checked ~ * .by-time, #by-step:checked ~ * .by-step { display: block }
svg text { fill: var(--dim); font-size: 12px }
.grid { fill: none; stroke: var(--rule) }
.line, .mark { fill: none; stroke: var(--own); stroke-width: 1.8; stroke-linejoin: round; stroke-linecap: round }
.mark { pointer-events: all }
.mark.alarm, .mark.beyond { fill: var(--own); stroke-width: 1 }
.band { fill: var(--own); opacity: .18 }
.gap { fill: var(--own); opacity: .12 }
.guide { stroke: var(--own); opacity: .45; stroke-dasharray: 3 3 }
</style>
)";

// Of a long table, the first and the last rows.
std::string table_section(std::string_view id, std::string_view title, const Table& rows) {
  constexpr std::size_t kFirstRows = 20;
  constexpr std::size_t kLastRows = 180;
  if (rows.size() < 2) return {};
  std::string out = cat("<section id=\"", id, "\"><h2>", title, "</h2><div class=\"scroll\"><table>\n");
  for (std::size_t index = 0; index < rows.size(); ++index) {
    if (index == kFirstRows + 1 && rows.size() > index + kLastRows) {
      const std::size_t left_out = rows.size() - kLastRows - index;
      out += cat(R"(<tr><td class="hint" colspan=")", rows[0].size(), "\">", counted(left_out, "more row"),
                 ", which <code>ckpt report</code> prints</td></tr>\n");
      index += left_out;
    }
    const char* tag = index == 0 ? "th" : "td";
    out += "<tr>";
    for (const std::string& text : rows[index]) out += cat('<', tag, '>', escape_html(text), "</", tag, '>');
    out += "</tr>\n";
  }
  return out + "</table></div></section>\n";
}

std::string figures_list(const Story& story) {
  std::string out = "<dl>\n";
  for (const auto& [name, value, details] : headline_figures(story)) {
    out += cat("<div><dt>", name, "</dt><dd><b>", escape_html(value), "</b>");
    for (const std::string& detail : details) out += cat("<small>", escape_html(detail), "</small>");
    out += "</dd></div>\n";
  }
  return out + "</dl>\n";
}

std::string time_section(const Times& times) {
  if (times.total_s() <= 0) return {};
  std::string bar;
  std::string legend;
  for (const auto& [key, name, seconds] : time_parts(times)) {
    const double share = seconds / times.total_s();
    if (seconds > 0) bar += cat("<i class=\"", key, R"(" style="flex: )", share * 1000, "\"></i>");
    legend += cat("<li><i class=\"", key, "\"></i>", name, " <b>", escape_html(format_duration(seconds)),
                  "</b> ", escape_html(format_share(share)), "</li>\n");
  }
  if (times.stopped_s > 0)
    legend += cat("<li>Not counted: stopped for ", escape_html(format_duration(times.stopped_s)), "</li>\n");
  return cat(R"(<section id="time"><h2>Where the time went</h2><div class="bar">)", bar,
             "</div>\n<ul class=\"legend\">", legend, "</ul></section>\n");
}

std::string notes_section(const std::vector<std::string>& notes) {
  if (notes.empty()) return {};
  std::string out = "<section id=\"notes\"><h2>What this report lacks</h2><ul>\n";
  for (std::string note : notes) {
    if (note[0] >= 'a' && note[0] <= 'z') note[0] += 'A' - 'a';
    out += cat("<li>", escape_html(note), ".</li>\n");
  }
  return out + "</ul></section>\n";
}

}  // namespace

std::string escape_html(std::string_view text) {
  std::string out;
  for (const char letter : printable(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    out += is_markup ? cat("&#", int{letter}, ';') : std::string(1, letter);
  }
  return out;
}

std::string to_page(const Story& story) {
  const std::string name = escape_html(shortened(story.id.empty() ? story.path : story.id, 300));
  return cat(kPageHead, "<title>", name, ": ckptd report</title>\n<header><h1>", name, "</h1><p>",
             escape_html(describe_run(story)), "</p></header>\n", figures_list(story),
             notes_section(story.notes), loss_charts(story), time_section(story.totals.times),
             table_section("attempts", "Attempts", attempts_table(story)),
             table_section("events", "Alarms and rollbacks", events_table(story)),
             table_section("ranks", "Ranks, by the time that they stalled", ranks_table(story)), "<footer>",
             escape_html(story.path), " on ", format_time(wall_seconds()),
             ", by ckptd " CKPTD_VERSION "</footer>\n</html>\n");
}

}  // namespace ckptd::cli::story
