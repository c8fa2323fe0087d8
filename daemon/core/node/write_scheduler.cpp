#include "daemon/core/node/write_scheduler.hpp"

#include <algorithm>
#include <tuple>
#include <vector>

namespace ckptd {

void WriteScheduler::configure(const Config::Daemon& config) {
  concurrent_writes_ = config.concurrent_writes;
  share_.cap.set_rate(config.max_write_rate);
}

void WriteScheduler::start_writes() {
  const auto runs = runs_.all();
  const auto paused = runs_.recovering();
  std::size_t writing = 0;
  std::vector<std::tuple<bool, double, std::size_t>> waiting;
  for (std::size_t index = 0; index < runs.size(); ++index) {
    const Run& run = *runs[index];
    writing += run.is_writing() ? 1 : 0;
    if (run.can_write() && !paused.contains(run.directory()) && shutdown_.allows_write(run))
      waiting.emplace_back(!run.ring().is_urgent(), run.write_began_at_s(), index);
  }
  std::sort(waiting.begin(), waiting.end());
  for (const auto& [ordinary, began_at_s, index] : waiting) {
    if (writing++ >= concurrent_writes_ + (ordinary ? 0 : 1)) break;
    runs[index]->start_write();
  }
}

}  // namespace ckptd
