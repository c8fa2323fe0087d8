#pragma once

// Keeps spdlog's headers in one file. Every line is escaped, so no user's text can forge another.

#include <string_view>

#include "common/os/text.hpp"

namespace ckptd::log {

enum class Level { info, warning, error };

// Sends the log to standard error, with priorities in place of times if that is systemd's journal.
void start();
void set_level(Level level);
void write(Level level, std::string_view line);

template <class... Parts>
void info(const Parts&... parts) {
  write(Level::info, cat(parts...));
}

template <class... Parts>
void warning(const Parts&... parts) {
  write(Level::warning, cat(parts...));
}

template <class... Parts>
void error(const Parts&... parts) {
  write(Level::error, cat(parts...));
}

}  // namespace ckptd::log
