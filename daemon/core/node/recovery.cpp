// How rings pass from one daemon to the next: the parts of Run and Node that make and take a KeptRing.

#include <poll.h>

#include "common/os/system.hpp"
#include "daemon/core/base/log.hpp"
#include "daemon/core/node/node.hpp"

namespace ckptd {
namespace {

// A trainer that was connected to the last daemon. If it lives, it still writes into its ring.
class AbsentTrainer final : public Peer {
 public:
  AbsentTrainer(const Services& services, ProcessId process, std::shared_ptr<const Fd> pidfd)
      : services_(services),
        process_(std::move(process)),
        pidfd_(std::move(pidfd)),
        since_s_(services.now_s()) {}

  void send(protocol::Message /*message*/) override {}
  void watch(const ProcessId& /*process*/, Fd /*pidfd*/) override {}

  [[nodiscard]] bool is_gone() const override {
    if (pidfd_) {
      pollfd entry{pidfd_->get(), POLLIN, 0};
      return ::poll(&entry, 1, 0) > 0;
    }
    // One that cannot be seen from here would have connected by now.
    return !process_.alive().value_or(services_.now_s() - since_s_ < kLeaseLapse_s);
  }

 private:
  const Services& services_;
  ProcessId process_;
  std::shared_ptr<const Fd> pidfd_;
  double since_s_;
};

}  // namespace

void Run::keep_ring() {
  if (!services_.keep_ring || !kept_.directory) return;
  using Trainer = KeptRing::Trainer;
  KeptRing::Note& note = kept_.note;
  note.id = id_;
  note.request.resume = attempt_;
  note.deleter = persister.target.attempt;
  note.trainer = is_owned() ? Trainer::attached : crashed_ ? Trainer::crashed : Trainer::closed;
  kept_.uploads = mirror.owes();
  services_.keep_ring(
      {note, kept_.directory, is_owned() ? kept_.pidfd : nullptr, ring.descriptors(), kept_.uploads});
}

void Run::recover(KeptRing kept, const Config& config) {
  const protocol::Open& request = kept.note.request;
  ring.adopt(std::move(kept.slots));
  const bool uploads = request.rank == 0 && !request.run_id.empty() && !config.remote.url.empty();
  if ((ring.size() == 0 && !uploads) || !request.resume)
    fail(ErrorCode::not_found, "none of its slots is left");
  const auto disk = services_.open_disk(duplicate(kept.directory->get()), request.path, config.disk);
  attempt_ = *request.resume;
  aim({.request = request,
       .config = config,
       .disk = disk,
       .file = {kept.note.id},
       .directory_fd = kept.directory,
       .pidfd = kept.pidfd},
      kept.note.deleter, attempt_.number);
  resume_mirror();
  kept_.uploads = uploads;
  trainer_ = request.process;
  crashed_ = kept.note.trainer == KeptRing::Trainer::crashed;
  if (kept.note.trainer == KeptRing::Trainer::attached)
    absent_ = owner_ = std::make_shared<AbsentTrainer>(services_, trainer_, kept.pidfd);
  attached_at_s_ = detached_at_s_ = renewed_at_s_ = services_.now_s();
  log::info(label(), ": recovered the ring of attempt ", attempt_.number);

  // The lease tells other jobs and ranks that this ring is still to be written.
  if (!is_idle()) {
    tenure_ = std::make_shared<RunLease>(disk, request, config.retention);
    lease_state_ = Attempt::State::live;
  }
  auto durable = std::make_shared<std::optional<SnapshotHeader>>();
  recovering_ = true;
  strand_.push(
      [disk, durable, tenure = tenure_, wall_s = services_.wall_s] {
        if (const auto record = newest_record(*disk)) *durable = {.id = record->id, .time = record->time};
        if (tenure) tenure->claim(wall_s());
      },
      [this, durable](const std::exception_ptr& error) {
        recovering_ = false;
        persister.durable = *durable;
        if (error)
          log::warning(label(), ": going on without its lease: ", protocol::failure_from(error).message);
      });
}

void Node::recover(KeptRing kept) {
  const std::uint64_t key = kept.note.key;
  const Config config = config_of_known(kept.note.request);
  auto run = std::make_unique<Run>(services_, share_, key, DirectoryId{kept.note.device, kept.note.inode});
  run->recover(std::move(kept), config);
  runs_[key] = std::move(run);
}

// Until all of a run's leases are back, one rank would take another for lost.
std::set<DirectoryId> Node::recovering() const {
  std::set<DirectoryId> directories;
  for (const auto& [key, run] : runs_) {
    if (run->is_recovering()) directories.insert(run->directory());
  }
  return directories;
}

// Another release may have accepted what this one refuses. The snapshot is written all the same.
Config Node::config_of_known(const protocol::Open& request) const {
  Config config = config_;
  try {
    apply_config(config, request.config_text, request.config_name, ConfigScope::run);
  } catch (const Error& error) {
    log::warning("retention is off for ", in_quotes(request.path), ": ", error.what());
    config.retention = {.keep_last = INT64_MAX, .keep_protected = INT64_MAX};
    config.remote.url.clear();  // the run may have named another
    config.origins.clear();
  }
  config.disk.umask = request.umask;
  return config;
}

}  // namespace ckptd
