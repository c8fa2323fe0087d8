#pragma once

#include <cstdio>
#include <functional>
#include <string>

namespace ckptd {

using Warn = std::function<void(const std::string&)>;

inline void warn_on_stderr(const std::string& message) {
  std::fprintf(stderr, "ckptd: warning: %s\n", message.c_str());
}

}  // namespace ckptd
