#include "daemon/core/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace ckptd::log {
namespace {

spdlog::logger& logger() {
  static spdlog::logger instance("ckptd");
  return instance;
}

}  // namespace

void start(const std::string& level) {
  logger().sinks() = {std::make_shared<spdlog::sinks::stderr_sink_mt>()};
  logger().set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
  logger().set_level(spdlog::level::from_str(level));
}

void write(Level level, std::string_view line) {
  logger().log(static_cast<spdlog::level::level_enum>(spdlog::level::info + static_cast<int>(level)),
               spdlog::string_view_t(printable(line)));
}

}  // namespace ckptd::log
