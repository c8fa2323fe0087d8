#pragma once

#include "cli/progress.hpp"
#include "exchange/options.hpp"

namespace ckptd::cli {

// Draws the bar. From this call on, a signal that would end the process makes the function throw instead, so
// that half-written files are taken back.
exchange::OnProgress watch_transfer(Progress& progress);

}  // namespace ckptd::cli
