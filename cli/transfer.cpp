#include "cli/transfer.hpp"

#include <atomic>
#include <csignal>

#include "common/os/fail.hpp"

namespace ckptd::cli {
namespace {

std::atomic<bool> interrupted = false;

}  // namespace

void defer_signals() {
  std::signal(SIGXFSZ, SIG_IGN);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // What `nohup` ignores stays ignored.
    if (std::signal(number, [](int) { interrupted = true; }) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

exchange::OnProgress watch_transfer(Progress& progress) {
  defer_signals();
  return [&progress](std::uint64_t done_bytes, std::uint64_t total_bytes) {
    if (interrupted) fail(ErrorCode::io, "interrupted, and nothing was written");
    progress.update(done_bytes, total_bytes);
  };
}

}  // namespace ckptd::cli
