#pragma once

// What the daemon's status says, for other readers.

#include <string>

#include "ckptd/value.hpp"

namespace ckptd {

// Prometheus's text format. docs/operations.md lists the metrics.
std::string prometheus_text(const Value& status, double wall_s);

// For `systemctl status`.
std::string status_line(const Value& status);

}  // namespace ckptd
