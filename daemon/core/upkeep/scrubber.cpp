#include "daemon/core/upkeep/scrubber.hpp"

#include <algorithm>

#include "daemon/core/base/log.hpp"

namespace ckptd {
namespace {

// Each turn reads this many seconds' worth, and is followed by at least as long a pause.
constexpr double kTurn_s = 0.2;
constexpr double kAfterFailure_s = 60;

}  // namespace

void Scrubber::advance(const Persister::Target& target) {
  const double rate = target.config.scrub_rate;
  if (rate == 0 || target.rank != 0 || is_working() || services_.now_s() < next_at_s_) return;
  const auto findings = std::make_shared<Scrub::Findings>();
  strand_.push([scrub = scrub_, disk = target.disk, findings,
                rate] { *findings = scrub->advance(*disk, static_cast<std::uint64_t>(rate * kTurn_s)); },
               [this, findings, rate, label = target.label](const std::exception_ptr& error) {
                 const double pause_s = std::max(kTurn_s, static_cast<double>(findings->read_bytes) / rate);
                 next_at_s_ = services_.now_s() + (error ? kAfterFailure_s : pause_s);
                 if (error)
                   log::warning(label, ": the scrub failed: ", protocol::failure_from(error).message);
                 faults_ += findings->faults.size();
                 for (const std::string& fault : findings->faults)
                   log::error(label, ": the scrub found damage: ", fault,
                              ". `ckpt verify` names what it harms");
               });
}

}  // namespace ckptd
