#pragma once

#include "daemon/core/commit/persister.hpp"
#include "store/history/scrub.hpp"

namespace ckptd {

// Paces a run's scrub to `storage.scrub_rate`, and logs what it finds.
class Scrubber {
 public:
  explicit Scrubber(const Services& services) : services_(services), strand_(services) {}

  void advance(const Persister::Target& target);
  [[nodiscard]] bool is_working() const { return strand_.size() > 0; }
  [[nodiscard]] std::uint64_t faults() const { return faults_; }

 private:
  const Services& services_;
  std::shared_ptr<Scrub> scrub_ = std::make_shared<Scrub>();
  double next_at_s_ = 0;
  std::uint64_t faults_ = 0;
  Strand strand_;
};

}  // namespace ckptd
