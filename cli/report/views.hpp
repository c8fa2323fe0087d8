#pragma once

// The forms in which a story is shown, and the words that the terminal and the page share.

#include "ckptd/value.hpp"
#include "cli/report/story.hpp"

namespace ckptd::cli::story {

// Its first row has the headings. The cells are plain text, and may hold what a user wrote.
using Table = std::vector<std::vector<std::string>>;

// One headline figure, such as {"Steps lost", "12", {"of 400", "12 done again"}}.
struct Figure {
  std::string name;
  std::string value;
  std::vector<std::string> details;
};

// One of the parts of Times that make up its total.
struct TimePart {
  const char* key;
  const char* name;
  double seconds;
};

const char* ending_name(Ending ending);
const char* source_name(const StepTotals& totals);
std::string describe_ending(const AttemptStory& attempt);
std::string with_commas(std::uint64_t number);
std::string counted(std::uint64_t count, std::string_view noun, std::string_view plural_ending = "s");
std::string format_duration(double seconds);
std::string format_share(double share);

// Such as "finished at step 1,000, after 3 attempts".
std::string describe_run(const Story& story);
std::vector<Figure> headline_figures(const Story& story);
std::vector<TimePart> time_parts(const Times& times);
Table attempts_table(const Story& story);
Table events_table(const Story& story);
// The ranks that stalled longest, over all attempts. It has no rows for a job of one rank.
Table ranks_table(const Story& story);

Value to_value(const Story& story);
// HTML that needs no other file and has no script. Its size is bounded.
std::string to_page(const Story& story);
// The part of that page with the loss. Empty when no step is known.
std::string loss_charts(const Story& story);
std::string escape_html(std::string_view text);

}  // namespace ckptd::cli::story
