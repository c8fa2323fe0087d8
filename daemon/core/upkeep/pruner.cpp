#include "daemon/core/upkeep/pruner.hpp"

#include <utility>

namespace ckptd {

void Pruner::tidy(Pacer& pacer, std::function<void()> done) {
  unwanted_.merge(deferred_);
  deferred_.clear();
  const auto deferred = std::make_shared<std::set<CheckpointId>>(unwanted_);  // all, if the work cannot run
  services_.background([deleter = deleter(), unwanted = std::exchange(unwanted_, {}),
                        with_retention = std::exchange(retention_due_, false), deferred,
                        &pacer] { *deferred = deleter.tidy(unwanted, with_retention, pacer); },
                       [this, deferred, done = std::move(done)](const std::exception_ptr&) {
                         deferred_ = std::move(*deferred);
                         done();
                       });
}

}  // namespace ckptd
