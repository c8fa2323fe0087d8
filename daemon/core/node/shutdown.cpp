#include "daemon/core/node/shutdown.hpp"

#include <algorithm>
#include <set>

#include "common/os/assert.hpp"

namespace ckptd {

// A trainer that outlives the daemon keeps what it captures later, and hands it to the next one.
std::uint64_t Shutdown::last_to_deliver(const Run& run) const {
  const auto found = newest_at_stop_.find(&run);
  return found != newest_at_stop_.end() && run.has_trainer() ? found->second : UINT64_MAX;
}

// While a failing disk or a last upload keeps the daemon from exiting, all runs are served as usual.
std::uint64_t Shutdown::last_to_write(const Run& run) const {
  if (stage_ == Stage::orderly) {
    const auto runs = runs_.all();
    if (std::any_of(runs.begin(), runs.end(), [](const Run* each) { return each->delays_exit(); }))
      return UINT64_MAX;
  }
  return last_to_deliver(run);
}

bool Shutdown::allows_write(const Run& run) const {
  return run.owes(last_to_write(run)) && !has_given_up(run);
}

void Shutdown::advance() {
  CKPTD_ASSERT(has_begun());
  const auto runs = runs_.all();
  std::set<DirectoryId> still_writing = runs_.recovering();
  for (Run* run : runs) {
    if (!newest_at_stop_.contains(run)) newest_at_stop_[run] = run->owe_newest(Cause::daemon_stopping);
    run->prepare_exit(is_forced());
    if (run->owes(last_to_deliver(*run), Run::Until::delivered)) still_writing.insert(run->directory());
  }
  for (Run* run : runs) {
    if (!still_writing.contains(run->directory())) run->finish_uploads(last_to_deliver(*run));
  }
}

bool Shutdown::is_complete() const {
  if (!has_begun()) return false;
  const auto runs = runs_.all();
  return std::all_of(runs.begin(), runs.end(), [this](const Run* run) {
    return newest_at_stop_.contains(run) && run->has_begun_last_uploads() && !run->is_working() &&
           (has_given_up(*run) || !run->owes(last_to_write(*run), Run::Until::delivered));
  });
}

}  // namespace ckptd
