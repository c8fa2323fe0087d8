#include "daemon/core/upkeep/deleter.hpp"

#include "daemon/core/base/log.hpp"
#include "store/format/attempt.hpp"

namespace ckptd {

void Deleter::if_allowed(const std::function<void()>& work) const {
  try {
    if (target_.duties.maintains_directory && !target_.disk->is_deleted() &&
        !is_superseded(*target_.disk, target_.deleting_attempt))
      work();
  } catch (const Error& error) {
    log::warning(target_.label, ": retention stopped: ", error.what());
  }
}

std::vector<CheckpointId> Deleter::plan(Archive::Access& access) const {
  return target_.duties.plans_retention ? access.plan(target_.config.retention) : std::vector<CheckpointId>();
}

// Returns those that were deferred.
std::set<CheckpointId> Deleter::remove_or_defer(Archive::Access& access,
                                                std::vector<CheckpointId> ids) const {
  std::set<CheckpointId> deferred(ids.begin(), ids.end());
  if (backlog_) backlog_->defer_removals(target_, access.history(), ids);
  for (const CheckpointId& id : ids) deferred.erase(id);
  access.remove(ids);
  return deferred;
}

void Deleter::apply_retention() const {
  if_allowed([this] {
    auto access = target_.lock_archive();
    remove_or_defer(access, plan(access));
  });
}

void Deleter::apply_retention(Archive::Access& access) const {
  if_allowed([&] { remove_or_defer(access, plan(access)); });
}

void Deleter::note_given_up() const {
  if_allowed([this] { target_.lock_archive().note_given_up(); });
}

std::set<CheckpointId> Deleter::tidy(std::set<CheckpointId> unwanted, bool with_retention,
                                     Pacer& pacer) const {
  std::set<CheckpointId> deferred;
  if_allowed([&] {
    deferred = unwanted;  // in case this fails
    auto access = target_.lock_archive();
    if (with_retention) remove_or_defer(access, plan(access));
    std::erase_if(unwanted, [&](const CheckpointId& id) { return !access.history().entries.contains(id); });
    deferred = unwanted.empty() ? unwanted : remove_or_defer(access, {unwanted.begin(), unwanted.end()});
    access.sweep(pacer);
  });
  return deferred;
}

Deleter Deleter::beside_writes() const {
  RunTarget target = target_;
  target.archive = std::make_shared<Archive>(target.disk, true);
  target.config.client.timeout_s = kBusyLeaseRenewal_s;
  return {std::move(target), backlog_};
}

bool Deleter::free_space() const {
  bool removed = false;
  if_allowed([&] {
    auto access = target_.lock_archive();
    const auto unwanted = plan(access);
    const std::size_t before = access.history().entries.size();
    remove_or_defer(access, unwanted);
    removed = access.history().entries.size() < before;
    Pacer unhurried;
    access.sweep(unhurried);
  });
  if (removed) log::info(target_.label, ": applied retention early, since the disk is full");
  return removed;
}

}  // namespace ckptd
