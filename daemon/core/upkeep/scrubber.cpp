#include "daemon/core/upkeep/scrubber.hpp"

#include <algorithm>

#include "daemon/core/base/log.hpp"

namespace ckptd {
namespace {

// Each batch reads this many seconds' worth, and is followed by at least as long a pause.
constexpr double kScrubBatch_s = 0.2;
constexpr double kScrubRetry_s = 60;

}  // namespace

void Scrubber::advance() {
  const double rate = target_.config.scrub_rate;
  if (rate == 0 || !target_.duties.maintains_directory || is_working() || services_.now_s() < next_at_s_)
    return;
  const auto findings = std::make_shared<Scrub::Findings>();
  const auto read = [scrub = scrub_, disk = target_.disk, findings, rate] {
    *findings = scrub->advance(*disk, static_cast<std::uint64_t>(rate * kScrubBatch_s));
  };
  strand_.push(read, [this, findings, rate, label = target_.label](const std::exception_ptr& error) {
    const double pause_s = std::max(kScrubBatch_s, static_cast<double>(findings->read_bytes) / rate);
    next_at_s_ = services_.now_s() + (error ? kScrubRetry_s : pause_s);
    if (error) log::warning(label, ": the scrub failed: ", protocol::failure_from(error).message);
    faults_ += findings->faults.size();
    for (const std::string& fault : findings->faults)
      log::error(label, ": the scrub found damage: ", fault, ". `ckpt verify` names what it harms");
    if (!findings->faults.empty()) on_damage_();
  });
}

}  // namespace ckptd
