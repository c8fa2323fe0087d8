#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>

#include "cli/cli.hpp"
#include "cli/report/axes.hpp"
#include "cli/report/views.hpp"

namespace ckptd::cli::story {
namespace {

// The plot within the picture. Above it are the events, and below it the checkpoints.
constexpr double kPlotLeft = 64;
constexpr double kPlotWidth = 1000;
constexpr double kPlotTop = 62;
constexpr double kPlotHeight = 300;
constexpr double kPlotBottom = kPlotTop + kPlotHeight;
constexpr std::size_t kMostPoints = 3000;
constexpr std::size_t kMostCurves = 1000;

enum class Marker : std::uint8_t { checkpoint, alarm, rollback, crash, nonfinite, above, below };

struct MarkerStyle {
  const char* css_class;
  const char* legend;
  const char* shape;  // a path that starts from its centre
  double y;
  bool has_guide;
  double room;  // those closer than this are drawn as one
};

constexpr std::array<MarkerStyle, 7> kMarkerStyles{{
    {"checkpoint", "Checkpoint", "m0-4v8", kPlotBottom + 11, false, 4},
    {"alarm", "Alarm", "m0-5.5 5.5 5.5-5.5 5.5-5.5-5.5z", kPlotTop - 12, true, 10},
    {"rollback", "Rollback", "m-2-6-3.5 3.5 3.5 3.5m-3.5-3.5h7a3.8 3.8 0 0 1 0 7.600h-4", kPlotTop - 30, true,
     14},
    {"crash", "Crash", "m-4.5-4.5 9 9m0-9-9 9", kPlotTop - 48, true, 12},
    {"nonfinite", "NaN or infinite", "m-3.5 0a3.5 3.5 0 0 0 7 0 3.5 3.5 0 0 0-7 0", kPlotTop + 18, false, 9},
    {"beyond", "Above the scale", "m0-4 4 7h-8z", kPlotTop + 5, false, 9},
    {"beyond", "Below the scale", "m0 4 4-7h-8z", kPlotBottom - 5, false, 9},
}};

// Some steps of one attempt, which were either all kept or all lost.
struct Curve {
  std::vector<StepSpan> points;
  bool is_lost = false;
};

double mean_of(const StepSpan& span) {
  // Their sum may have overflowed.
  const double mean = span.loss_sum / static_cast<double>(span.losses);
  return std::isfinite(mean) ? mean : span.loss_max;
}

// Its first span may have taken hours.
double first_step_at(const AttemptStory& attempt) {
  const double at = std::ranges::min(attempt.spans, {}, &StepSpan::last_step_at).last_step_at;
  return attempt.has_journal() ? std::min(at, attempt.ranks[0].totals.first_step_at) : at;
}

std::string pixels(double value) { return cat(std::round(value * 10) / 10); }

std::vector<Curve> curves_of(const Story& story) {
  std::size_t count = 0;
  for (const AttemptStory& attempt : story.attempts) count += attempt.spans.size();
  const std::size_t joined = count / kMostPoints + 1;
  std::vector<Curve> curves;
  for (const AttemptStory& attempt : story.attempts) {
    std::array<Curve, 2> own{Curve{}, Curve{.is_lost = true}};
    std::array<std::size_t, 2> counts{};
    for (const StepSpan& span : attempt.spans) {
      const std::size_t which = span.last_step > attempt.kept_until_step ? 1 : 0;
      if (counts.at(which)++ % joined == 0) own.at(which).points.emplace_back();
      own.at(which).points.back().add(span);
    }
    auto& [kept, lost] = own;
    if (!kept.points.empty() && !lost.points.empty()) {
      StepSpan fork = kept.points.back();
      if (fork.losses > 0) fork.loss_min = fork.loss_max = mean_of(fork);
      fork.nonfinite_losses = 0;
      lost.points.insert(lost.points.begin(), fork);
    }
    for (Curve& curve : own) {
      if (!curve.points.empty()) curves.push_back(std::move(curve));
    }
  }
  const std::size_t stride = curves.size() / kMostCurves + 1;
  std::vector<Curve> drawn;
  for (std::size_t index = 0; index < curves.size(); index += stride)
    drawn.push_back(std::move(curves[index]));
  // What was kept lies on top.
  std::ranges::stable_sort(drawn, std::greater(), &Curve::is_lost);
  return drawn;
}

// Of the steps that were kept, if those have any.
std::vector<double> losses_of(const std::vector<Curve>& curves) {
  std::array<std::vector<double>, 2> losses;
  for (const Curve& curve : curves) {
    for (const StepSpan& span : curve.points) {
      std::vector<double>& own = losses.at(curve.is_lost ? 1 : 0);
      // The loss falls fastest at the start, where a mean is far below the first value.
      if (span.losses > 0) own.push_back(own.empty() ? span.loss_max : mean_of(span));
    }
  }
  if (losses[0].size() < losses[1].size())
    losses[0].insert(losses[0].end(), losses[1].begin(), losses[1].end());
  return losses[0];
}

// One picture. Without losses, it shows the steps over time.
class Chart {
 public:
  using Place = std::function<double(std::int64_t step, double time)>;

  Chart(const ValueAxis& y_axis, bool shows_loss, Place place)
      : y_axis_(y_axis), shows_loss_(shows_loss), place_(std::move(place)) {}

  void add_axes(const std::vector<Tick>& x_ticks, std::string_view x_name) {
    for (const auto& [at, label] : y_axis_.ticks()) {
      const double y = kPlotBottom - at * kPlotHeight;
      svg_ += cat(R"(<path class="grid" d="M)", kPlotLeft, ' ', pixels(y), 'h', kPlotWidth, "\"/>");
      add_text(kPlotLeft - 8, y + 4, "end", label);
    }
    svg_ += cat(R"(<path class="grid" d="M)", kPlotLeft, ' ', kPlotTop, 'v', kPlotHeight, 'h', kPlotWidth,
                "\"/>");
    for (const auto& [at, label] : x_ticks)
      add_text(kPlotLeft + at * kPlotWidth, kPlotBottom + 34, "middle", label);
    add_text(kPlotLeft + kPlotWidth / 2, kPlotBottom + 54, "middle", x_name);
  }

  void add_gap(double from, double to, bool is_restart, const std::string& title) {
    if ((to - from) * kPlotWidth < 1) return;
    (is_restart ? has_restart_ : has_stop_) = true;
    svg_ += cat(R"(<rect class="gap )", is_restart ? "restart" : "lost", R"(" x=")",
                pixels(kPlotLeft + from * kPlotWidth), R"(" y=")", kPlotTop, R"(" width=")",
                pixels((to - from) * kPlotWidth), R"(" height=")", kPlotHeight, "\"><title>",
                escape_html(title), "</title></rect>\n");
  }

  void add_curve(const Curve& curve) {
    // A loss that is not finite breaks the line. A step without a loss does not.
    std::vector<const StepSpan*> unbroken;
    for (const StepSpan& span : curve.points) {
      if (!shows_loss_ || span.losses > 0) unbroken.push_back(&span);
      if (!shows_loss_) continue;
      if (span.losses == 0 && span.nonfinite_losses > 0) add_line(std::exchange(unbroken, {}), curve.is_lost);
      mark_extremes(span);
    }
    add_line(unbroken, curve.is_lost);
  }

  void mark(Marker marker, std::int64_t step, double time, const std::string& title) {
    const double x = x_of(step, time);
    const auto cell = static_cast<int>(x / style_of(marker).room);
    ++marks_.try_emplace({marker, cell}, Mark{x, title}).first->second.count;
  }

  [[nodiscard]] bool has(Marker marker) const {
    return std::ranges::any_of(marks_, [marker](const auto& entry) { return entry.first.first == marker; });
  }

  [[nodiscard]] bool has_restart() const { return has_restart_; }
  [[nodiscard]] bool has_stop() const { return has_stop_; }

  [[nodiscard]] std::string finish(std::string_view css_class, std::string_view label) const {
    std::string guides;
    std::string marks;
    for (const auto& [key, mark] : marks_) {
      const MarkerStyle& style = style_of(key.first);
      if (style.has_guide) {
        guides += cat(R"(<path class="guide )", style.css_class, R"(" d="M)", pixels(mark.x), ' ',
                      style.y + 8, 'V', kPlotBottom, "\"/>");
      }
      marks += cat(R"(<path class="mark )", style.css_class, R"(" d="M)", pixels(mark.x), ' ', style.y,
                   style.shape, "\"><title>", escape_html(shortened(mark.title, 200)),
                   mark.count > 1 ? cat(" (and ", with_commas(mark.count - 1), " more here)") : "",
                   "</title></path>\n");
    }
    return cat(R"(<svg class="chart )", css_class, R"(" role="img" aria-label=")", label,
               R"(" viewBox="0 0 )", kPlotLeft + kPlotWidth + 32, ' ', kPlotBottom + 60, "\">\n", guides,
               svg_, marks, "</svg>\n");
  }

  static const MarkerStyle& style_of(Marker marker) {
    return kMarkerStyles.at(static_cast<std::size_t>(marker));
  }

 private:
  struct Mark {
    double x;
    std::string title;  // of the first
    std::size_t count = 0;
  };

  [[nodiscard]] double x_of(std::int64_t step, double time) const {
    return kPlotLeft + std::clamp(place_(step, time), 0.0, 1.0) * kPlotWidth;
  }

  [[nodiscard]] std::string point(const StepSpan& span, double value) const {
    const double y = kPlotBottom - std::clamp(y_axis_.position(value), 0.0, 1.0) * kPlotHeight;
    return cat(pixels(x_of(span.last_step, span.last_step_at)), ' ', pixels(y), ' ');
  }

  void add_text(double x, double y, const char* anchor, std::string_view text) {
    svg_ += cat("<text x=\"", pixels(x), "\" y=\"", pixels(y), "\" text-anchor=\"", anchor, "\">",
                escape_html(text), "</text>\n");
  }

  void add_line(const std::vector<const StepSpan*>& spans, bool is_lost) {
    if (spans.empty()) return;
    const char* css_class = is_lost ? "lost" : "useful";
    if (shows_loss_ &&
        std::ranges::any_of(spans, [](auto* span) { return span->loss_min < span->loss_max; })) {
      svg_ += cat(R"(<path class="band )", css_class, R"(" d="M)");
      for (const StepSpan* span : spans) svg_ += point(*span, span->loss_max);
      for (auto span = spans.rbegin(); span != spans.rend(); ++span) svg_ += point(**span, (*span)->loss_min);
      svg_ += "z\"/>\n";
    }
    svg_ += cat(R"(<path class="line )", css_class, R"(" d="M)");
    for (const StepSpan* span : spans)
      svg_ += point(*span, shows_loss_ ? mean_of(*span) : static_cast<double>(span->last_step));
    svg_ += spans.size() == 1 ? "m-1 0a1 1 0 0 0 2 0 1 1 0 0 0-2 0\"/>\n" : "\"/>\n";
  }

  void mark_extremes(const StepSpan& span) {
    const std::string step = with_commas(span.last_step);
    const std::string where =
        span.losses + span.nonfinite_losses > 1 ? "in the steps up to " + step : "at step " + step;
    const auto add = [&](Marker marker, const std::string& what) {
      mark(marker, span.last_step, span.last_step_at, cat("Loss ", what, ' ', where));
    };
    if (span.nonfinite_losses > 0) add(Marker::nonfinite, "not finite");
    if (span.losses > 0 && y_axis_.position(span.loss_max) > 1) add(Marker::above, cat(span.loss_max));
    if (span.losses > 0 && y_axis_.position(span.loss_min) < 0) add(Marker::below, cat(span.loss_min));
  }

  const ValueAxis& y_axis_;
  bool shows_loss_;
  Place place_;
  std::string svg_;
  bool has_restart_ = false;
  bool has_stop_ = false;
  std::map<std::pair<Marker, int>, Mark> marks_;
};

void draw_story(Chart& chart, const Story& story, const std::vector<Curve>& curves) {
  for (const Curve& curve : curves) chart.add_curve(curve);
  for (const AttemptStory& attempt : story.attempts) {
    for (const auto& [step, time, cause] : attempt.writes.commits) {
      chart.mark(
          Marker::checkpoint, step, time,
          cat("Checkpoint of step ", with_commas(step), cause == Cause::none ? "" : ": ", detail_of(cause)));
    }
    for (const auto& [step, time, cause, text] : attempt.events)
      chart.mark(cause == Cause::none ? Marker::rollback : Marker::alarm, step, time, text);
    if (attempt.spans.empty()) continue;
    const StepSpan& last = attempt.spans.back();
    const std::string title = cat("Attempt ", attempt.number, ' ', describe_ending(attempt), " after step ",
                                  with_commas(last.last_step));
    if (attempt.ending == Ending::crashed || attempt.ending == Ending::lost)
      chart.mark(Marker::crash, last.last_step, last.last_step_at, title);
    if (attempt.ending == Ending::went_back)
      chart.mark(Marker::rollback, last.last_step, last.last_step_at, title);
  }
}

void draw_gaps(Chart& chart, const Story& story, const TimeAxis& axis) {
  const AttemptStory* previous = nullptr;
  double drawn_until = 0;
  for (const AttemptStory& attempt : story.attempts) {
    if (attempt.spans.empty()) continue;
    if (previous != nullptr) {
      const double from = previous->spans.back().last_step_at;
      const double to = first_step_at(attempt);
      const bool is_restart = attempt.times.restart_s > attempt.times.stopped_s && previous->has_journal();
      chart.add_gap(
          std::max(axis.position(from), drawn_until), axis.position(to), is_restart,
          cat(format_duration(to - from), " between attempts ", previous->number, " and ", attempt.number));
      drawn_until = std::max(drawn_until, axis.position(to));
    }
    previous = &attempt;
  }
}

std::string legend_of(const Chart& chart, const std::vector<Curve>& curves, bool shows_loss) {
  constexpr const char* kBox = "m-7-5h14v10h-14z";
  std::string out;
  const auto add = [&out](const std::string& css_class, const char* shape, const char* name) {
    out += cat(R"(<li><svg viewBox="-8 -8 16 16"><path class=")", css_class, R"(" d="M0 0)", shape,
               "\"/></svg>", name, "</li>\n");
  };
  add("line useful", "m-7 0h14", "Steps that were kept");
  if (curves.front().is_lost) add("line lost", "m-7 0h14", "Steps that were lost");
  const auto has_band = [](const Curve& curve) {
    return std::ranges::any_of(curve.points,
                               [](const StepSpan& span) { return span.loss_min < span.loss_max; });
  };
  if (shows_loss && std::ranges::any_of(curves, has_band)) add("band useful", kBox, "Lowest to highest");
  if (chart.has_restart()) add("gap restart", kBox, "Restart");
  if (chart.has_stop()) add("gap lost", kBox, "Between attempts");
  for (std::size_t index = 0; index < kMarkerStyles.size(); ++index) {
    const MarkerStyle& style = kMarkerStyles.at(index);
    if (chart.has(static_cast<Marker>(index))) add(cat("mark ", style.css_class), style.shape, style.legend);
  }
  return cat("<ul class=\"legend\">", out, "</ul>");
}

}  // namespace

std::string loss_charts(const Story& story) {
  const std::vector<Curve> curves = curves_of(story);
  if (curves.empty()) return {};
  std::vector<TimeAxis::Stretch> busy;
  std::int64_t low_step = INT64_MAX;
  std::int64_t high_step = 0;
  for (const AttemptStory& attempt : story.attempts) {
    if (attempt.spans.empty()) continue;
    const StepSpan last = std::ranges::max(attempt.spans, {}, &StepSpan::last_step_at);
    busy.push_back({first_step_at(attempt), last.last_step_at});
    low_step = std::min(low_step, attempt.first_step.value_or(attempt.spans.front().last_step));
    high_step = std::max(high_step, attempt.spans.back().last_step);
  }
  const double began_at = std::ranges::min(busy, {}, &TimeAxis::Stretch::from).from;
  const TimeAxis time_axis(std::move(busy));
  const ValueAxis step_axis(low_step == 1 ? 0 : static_cast<double>(low_step),
                            static_cast<double>(high_step));
  const std::vector<double> losses = losses_of(curves);
  const bool shows_loss = !losses.empty();
  const ValueAxis y_axis = shows_loss ? ValueAxis::for_losses(losses) : step_axis;

  Chart by_time(y_axis, shows_loss, [&](std::int64_t, double time) { return time_axis.position(time); });
  by_time.add_axes(time_axis.ticks(),
                   cat("time since ", format_time(began_at),
                       time_axis.has_cuts() ? "; long waits between attempts are drawn short" : ""));
  draw_gaps(by_time, story, time_axis);
  draw_story(by_time, story, curves);
  std::string choices =
      shows_loss
          ? R"(<input type="radio" name="x" id="by-time" checked><label for="by-time">over time</label>)"
          : R"(<input type="radio" id="by-time" checked hidden>)";
  std::string pictures = by_time.finish("by-time", shows_loss ? "The loss over time" : "The steps over time");
  if (shows_loss) {
    Chart by_step(y_axis, true,
                  [&](std::int64_t step, double) { return step_axis.position(static_cast<double>(step)); });
    by_step.add_axes(step_axis.ticks(), "step");
    draw_story(by_step, story, curves);
    choices += R"(<input type="radio" name="x" id="by-step"><label for="by-step">by step</label>)";
    pictures += by_step.finish("by-step", "The loss by step");
  }
  const char* title = !shows_loss               ? "Steps"
                      : y_axis.is_logarithmic() ? "Loss, on a logarithmic scale"
                                                : "Loss";
  return cat(R"(<section id="loss"><h2>)", title, "</h2>", choices, "\n<div class=\"scroll\">", pictures,
             "</div>", legend_of(by_time, curves, shows_loss),
             shows_loss
                 ? ""
                 : R"(<p class="hint">The job gave ckptd no finite metric called <code>loss</code>.</p>)",
             "</section>\n");
}

}  // namespace ckptd::cli::story
