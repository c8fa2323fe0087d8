#include "cli/progress.hpp"

#include <sys/ioctl.h>

#include <algorithm>
#include <iostream>

#include "cli/width.hpp"
#include "common/os/system.hpp"
#include "common/os/text.hpp"

namespace ckptd::cli {
namespace {

constexpr std::size_t kBarWidth = 24;
constexpr double kRedraw_s = 0.1;
constexpr const char* kClearLine = "\r\x1b[K";

}  // namespace

Progress::Progress(const std::string& label)
    : label_(printable(label)),
      shown_(::isatty(STDERR_FILENO) == 1 && environment("TERM") != "dumb"),
      started_s_(monotonic_seconds()) {}

Progress::~Progress() {
  if (drawn_at_s_ != 0) std::cerr << kClearLine;
}

bool Progress::is_due() { return shown_ && monotonic_seconds() - drawn_at_s_ >= kRedraw_s; }

void Progress::update(std::uint64_t done_bytes, std::uint64_t total_bytes) {
  if (!is_due() || total_bytes == 0) return;
  done_bytes = std::min(done_bytes, total_bytes);
  draw(std::string(done_bytes * kBarWidth / total_bytes, '#'),
       cat(100 * done_bytes / total_bytes, "%  ", format_bytes(done_bytes), " of ",
           format_bytes(total_bytes)));
}

void Progress::pulse() {
  if (!is_due()) return;
  const double elapsed_s = monotonic_seconds() - started_s_;
  draw(std::string(static_cast<std::size_t>(elapsed_s / kRedraw_s) % (kBarWidth - 2), ' ') + "###",
       cat(static_cast<std::int64_t>(elapsed_s), " s"));
}

void Progress::draw(const std::string& bar, const std::string& figures) {
  drawn_at_s_ = monotonic_seconds();
  std::string line = cat(label_, " [", bar, std::string(kBarWidth - bar.size(), ' '), "] ", figures);
  // A line that wraps cannot be drawn over.
  if (winsize size{}; ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0)
    line.resize(cut_to_width(line, size.ws_col - 1).size());
  std::cerr << kClearLine + line;
}

}  // namespace ckptd::cli
