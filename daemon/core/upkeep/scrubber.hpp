#pragma once

#include <functional>
#include <memory>

#include "daemon/core/base/run_target.hpp"
#include "daemon/core/base/strand.hpp"
#include "store/history/scrub.hpp"

namespace ckptd {

// Paces a run's scrub to `storage.scrub_rate`, and logs what it finds.
class Scrubber {
 public:
  Scrubber(const Services& services, const RunTarget& target, std::function<void()> on_damage)
      : services_(services), target_(target), on_damage_(std::move(on_damage)), strand_(services) {}

  void advance();
  [[nodiscard]] bool is_working() const { return strand_.is_working(); }
  [[nodiscard]] std::uint64_t faults() const { return faults_; }

 private:
  const Services& services_;
  const RunTarget& target_;
  std::function<void()> on_damage_;
  std::shared_ptr<Scrub> scrub_ = std::make_shared<Scrub>();  // used on the strand only
  double next_at_s_ = 0;
  std::uint64_t faults_ = 0;
  Strand strand_;
};

}  // namespace ckptd
