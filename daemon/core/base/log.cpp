#include "daemon/core/base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

namespace ckptd::log {
namespace {

spdlog::logger& logger() {
  static spdlog::logger instance("ckptd");
  return instance;
}

spdlog::level::level_enum severity(Level level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::info + static_cast<int>(level));
}

// The variable may have been inherited by a process whose output goes elsewhere.
bool writes_to_journal() {
  static const bool journal = [] {
    struct stat info {};
    return ::fstat(STDERR_FILENO, &info) == 0 &&
           environment("JOURNAL_STREAM") == cat(info.st_dev, ':', info.st_ino);
  }();
  return journal;
}

}  // namespace

void start() {
  logger().sinks() = {std::make_shared<spdlog::sinks::stderr_sink_mt>()};
  logger().set_pattern(writes_to_journal() ? "%v" : "%Y-%m-%d %H:%M:%S.%e %l: %v");
}

void set_level(Level level) { logger().set_level(severity(level)); }

void write(Level level, std::string_view line) {
  constexpr std::array kPriorities{"<6>", "<4>", "<3>"};
  // The journal would break a longer line, and read a priority at the start of the rest.
  constexpr std::size_t kLongestLine = 32'000;
  const std::string text = cat(writes_to_journal() ? kPriorities.at(static_cast<std::size_t>(level)) : "",
                               cut_text(printable(line), kLongestLine));
  logger().log(severity(level), spdlog::string_view_t(text));
}

}  // namespace ckptd::log
