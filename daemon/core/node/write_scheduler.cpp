#include "daemon/core/node/write_scheduler.hpp"

namespace ckptd {

void WriteScheduler::configure(const Config::Daemon& config) {
  concurrent_writes_ = config.concurrent_writes;
  share_.cap.set_rate(config.max_write_rate);
}

void WriteScheduler::update(Run& run, bool is_paused) {
  forget(run);
  if (run.is_writing()) writing_.insert(&run);
  if (is_paused || !run.can_write() || !shutdown_.allows_write(run)) return;
  const Turn turn(!run.ring().is_urgent(), run.write_began_at_s(), runs_.key_of(run));
  waiting_.emplace(turn, &run);
  turns_.emplace(&run, turn);
}

void WriteScheduler::forget(const Run& run) {
  writing_.erase(&run);
  if (const auto turn = turns_.extract(&run)) waiting_.erase(turn.mapped());
}

void WriteScheduler::start_writes() {
  while (!waiting_.empty()) {
    const auto [turn, run] = *waiting_.begin();
    if (writing_.size() >= concurrent_writes_ + (std::get<bool>(turn) ? 0 : 1)) return;
    forget(*run);
    run->start_write();
    if (run->is_writing()) writing_.insert(run);
  }
}

}  // namespace ckptd
