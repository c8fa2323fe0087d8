#pragma once

#include "cli/progress.hpp"
#include "exchange/options.hpp"

namespace ckptd::cli {

// From this call on, a signal that would end the process makes `watch_transfer`'s function throw instead, so
// that half-written files are taken back.
void defer_signals();
// Draws the bar, and defers signals.
exchange::OnProgress watch_transfer(Progress& progress);

}  // namespace ckptd::cli
