#pragma once

// Axes map values to positions from 0 to 1, and what is off the scale beyond those.

#include <string>
#include <vector>

namespace ckptd::cli::story {

struct Tick {
  double at;
  std::string label;
};

class ValueAxis {
 public:
  // For whole numbers.
  ValueAxis(double low, double high);
  // Fits the ordinary ones among these finite losses, which come in the order of time. Spikes, and a run that
  // has diverged, are left off the scale.
  static ValueAxis for_losses(const std::vector<double>& losses);

  [[nodiscard]] bool is_logarithmic() const { return is_logarithmic_; }
  [[nodiscard]] double position(double value) const;
  [[nodiscard]] std::vector<Tick> ticks() const;

 private:
  double low_;
  double high_;
  bool is_logarithmic_ = false;
  bool is_whole_ = true;
};

// Shows the time since its start. A long wait between attempts is drawn short, to leave room for training.
class TimeAxis {
 public:
  struct Stretch {
    double from;
    double to;
  };

  // The times at which the job trained. There is at least one.
  explicit TimeAxis(std::vector<Stretch> busy);

  [[nodiscard]] double position(double time) const;
  [[nodiscard]] std::vector<Tick> ticks() const;
  [[nodiscard]] bool has_cuts() const { return has_cuts_; }

 private:
  struct Knot {
    double time;
    double drawn_s;  // how much of the axis lies before it
    bool ends_cut;
  };

  std::vector<Knot> knots_;
  bool has_cuts_ = false;
};

}  // namespace ckptd::cli::story
