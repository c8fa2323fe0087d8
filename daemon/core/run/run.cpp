#include "daemon/core/run/run.hpp"

#include <algorithm>
#include <memory>
#include <tuple>

#include "common/os/assert.hpp"
#include "daemon/core/base/log.hpp"
#include "daemon/core/commit/committers.hpp"
#include "daemon/core/run/run_status.hpp"
#include "daemon/core/upkeep/space.hpp"
#include "store/disk/view.hpp"

namespace ckptd {

Run::Run(const Services& services, DiskShare& share, std::uint64_t ring_key, DirectoryId directory)
    : services_(services),
      directory_(directory),
      trainer_(services),
      ring_(services, ring_key,
            [this](const std::string& error) {
              keep_ring();
              announce_ring(error);
            }),
      pruner_(services, target_),
      mirror_(services, target_, pruner_),
      transfers_(services, target_, trainer_),
      scrubber_(services, target_, [this] { mirror_.wake(); }),  // which mends damage from the remote
      persister_(
          services, share, ring_, target_, trainer_, pruner_, [this] { mirror_.wake(); },
          [this](const SnapshotHeader& header, const Journal::Writes& commit) {
            journal_.on_commit(header, commit);
          }),
      timer_(services, ring_, target_, trainer_, persister_),
      lease_(services, target_, trainer_, persister_),
      journal_(services, target_, trainer_, lease_),
      ring_keeper_(services, ring_key, directory, ring_, target_, trainer_) {}

void Run::attach(Opening opening, const Reply& reply) {
  CKPTD_ASSERT(stage_ != Stage::recovering);
  const bool same_process = opening.request.process.fields() == trainer_.process().fields();
  if (trainer_.is_present() && !(same_process && opening.request.resume)) {
    // A process that opens the run anew has closed the handle that it had under the last daemon.
    const bool reopens = same_process && trainer_.stage() == TrainerLink::Stage::awaited;
    if (!reopens && !trainer_.peer()->is_gone()) refuse_held_run(opening.request.path, trainer_.process());
    detach(true);
  }

  if (!opening.duties.writes) {
    trainer_.begin_opening(reply.peer, opening.request.process);
    return on_claimed(opening, {.attempt = *opening.request.join}, reply);
  }
  const auto shared = std::make_shared<Opening>(std::move(opening));
  const auto claim = std::make_shared<RunClaim>();
  lease_.hand_over(
      std::make_shared<RunLease>(shared->disk, shared->request, shared->config.retention, shared->duties),
      [shared, claim, snapshots = ring_.snapshots(), wall_s = services_.wall_s](RunLease& lease) {
        *claim = claim_run(lease, *shared, snapshots, wall_s);
      },
      [this, shared, claim, reply](const std::exception_ptr& error) {
        try {
          if (error) std::rethrow_exception(error);
          claim->retry ? reply(*claim->retry) : on_claimed(*shared, *claim, reply);
        } catch (const std::exception&) {
          reply(protocol::failure_from(std::current_exception()));
        }
        if (is_owned_by(*reply.peer) && !trainer_.is_open()) trainer_.turn_away();
      });
  trainer_.begin_opening(reply.peer, shared->request.process);
}

void Run::on_claimed(Opening& opening, const RunClaim& claim, const Reply& reply) {
  CKPTD_ASSERT(stage_ != Stage::recovering);
  const bool resumes = opening.request.resume.has_value();
  const std::uint32_t attempt = claim.attempt.number;
  trainer_.set_attempt(claim.attempt);
  // A new attempt deletes nothing until it begins to save: it may have opened the run only to read.
  bind(opening, resumes ? attempt : attempt - 1, resumes ? target_.first_attempt : attempt);
  stage_ = Stage::serving;
  if (claim.durable) persister_.set_durable(*claim.durable);
  persister_.retry_now();
  for (const SlotView& view : claim.stale) Ring::forget(view);
  ring_.adopt(std::move(opening.slots));
  if (!resumes) ring_.abandon_captures();
  resume_mirror();
  if (!is_owned_by(*reply.peer)) {
    // The trainer died while it waited, and may have handed back the only copy of a snapshot.
    persister_.owe_newest(Cause::trainer_died);
    return keep_ring();
  }
  keep_ring();
  // The last trainer's grant may be for another ring.slots, or from when memory was short.
  if (!resumes && (ring_.grant().slots != wanted_slots(ring_.demand()) || ring_.grant().streams))
    ring_.revoke_grant();

  std::vector<Fd> fds = ring_.descriptors();
  fds.insert(fds.begin(), trainer_.finish_opening());
  persister_.publish_durable();
  timer_.restart(claim.exposure);
  const Config& config = opening.config;
  reply(protocol::Opened{claim.attempt, config.client, claim.changed_settings, mirror_.is_on(),
                         claim.stale_attempt, target_.place.own_disks,
                         encode(JobRetention{config.retention, config.remote_retention(),
                                             config.remote.max_backlog})},
        std::move(fds));
  announce_ring();
  log::info(label(), ": attempt ", attempt, resumes ? " handed back by " : " opened by ",
            trainer_.process().describe());
}

void Run::recover(KeptRing kept, const Config& daemon_config) {
  CKPTD_ASSERT(stage_ == Stage::unbound);
  const protocol::Open& request = kept.note.request;
  Opening opening{.request = request,
                  .config = config_of_known_run(daemon_config, request),
                  .file = {kept.note.id},
                  .directory_fd = kept.directory,
                  .pidfd = kept.pidfd};
  opening.duties = duties_of(opening.config, request);
  ring_.adopt(std::move(kept.slots));
  const bool uploads = Mirror::applies_to(opening.config, opening.duties, request.run_id);
  if ((ring_.size() == 0 && !uploads) || !request.resume)
    fail(ErrorCode::not_found, "none of its slots is left");
  opening.disk =
      folder_of(services_.open_disk(duplicate(kept.directory->get()), request.path, opening.config.disk),
                folder_for(request));

  trainer_.set_attempt(*request.resume);
  bind(opening, kept.note.deleting_attempt, request.resume->number);
  stage_ = Stage::recovering;
  resume_mirror();
  if (uploads) ring_keeper_.assume_kept_for_uploads();
  recover_trainer(trainer_, kept, services_);
  log::info(label(), ": recovered the ring of attempt ", request.resume->number);

  // The lease tells other jobs and ranks that this ring is still to be written.
  auto lease =
      is_idle() || !target_.duties.writes
          ? nullptr
          : std::make_shared<RunLease>(opening.disk, request, opening.config.retention, opening.duties);
  const auto durable = std::make_shared<std::optional<SnapshotHeader>>();
  lease_.take_back(
      std::move(lease), [durable, disk = opening.disk] { *durable = read_newest_durable(*disk); },
      [this, durable](const std::exception_ptr& error) {
        CKPTD_ASSERT(stage_ == Stage::recovering);
        stage_ = Stage::serving;
        if (*durable) persister_.set_durable(**durable);
        if (error)
          log::warning(label(), ": going on without its lease: ", protocol::failure_from(error).message);
      });
}

void Run::bind(const Opening& opening, std::uint32_t deleting_attempt, std::uint32_t first_attempt) {
  const protocol::Open& request = opening.request;
  target_ = {.disk = opening.disk,
             .archive = std::make_shared<Archive>(opening.disk, true),
             .directory = opening.directory_fd,
             .config = opening.config,
             .duties = opening.duties,
             .path = request.path,
             .uuid = opening.file.uuid,
             .id = request.run_id.empty() ? opening.file.id : request.run_id,
             .remote_id = request.run_id,
             .rank = request.rank,
             .world_size = request.world_size,
             .deleting_attempt = deleting_attempt,
             .first_attempt = first_attempt,
             .place = request.place};
  const std::string whose = cat(is_copy() ? " (copy of rank " : " (rank ", request.rank_in_job(), ")");
  target_.label = cat("run ", in_quotes(target_.id), request.size_of_job() > 1 ? whose : "");
  ring_keeper_.set_request(request, opening.pidfd);
  mirror_.follow_target();
}

// A trainer that has already saved under the last daemon sends no second Begin.
void Run::resume_mirror() {
  const auto newest = ring_.newest_header();
  if (newest && newest->nonce == trainer_.attempt().nonce) mirror_.claim_for(trainer_.attempt());
}

void Run::detach(bool crashed) {
  if (trainer_.is_open()) log::info(label(), crashed ? ": the trainer is gone" : ": closed");
  journal_.write_now();
  trainer_.end(crashed);
  ring_.abandon_captures();
  mirror_.cancel_fetch();
  transfers_.cancel_requests();
  persister_.owe_newest(Cause::trainer_died);
  // A crashed job will be back, and its slots are worth keeping warm.
  if (!crashed) ring_.shrink(!is_copy());
  keep_ring();
  lease_.advance();
}

void Run::reconfigure(const Config& daemon_config) {
  Config& old = target_.config;
  Config fresh = config_of_known_run(daemon_config, ring_keeper_.request());
  std::tie(fresh.slots, fresh.client, fresh.disk, fresh.remote.url) =
      std::tie(old.slots, old.client, old.disk, old.remote.url);
  old = std::move(fresh);
  // A tighter retention may be what a write on a full disk waits for.
  if (persister_.owes() && target_.archive) pruner_.request_retention();
}

void Run::handle(const protocol::Body& request, const Reply& reply) {
  using namespace protocol;
  CKPTD_ASSERT(trainer_.is_open() && is_owned_by(*reply.peer));
  if (const auto* asked = std::get_if<Close>(&request)) return close(*asked, reply);
  if (!target_.duties.writes) fail(ErrorCode::invalid_argument, "that ring is only in memory");
  if (const auto* asked = std::get_if<Flush>(&request)) return flush(*asked, reply);
  if (const auto* asked = std::get_if<Begin>(&request)) return begin(*asked, reply);
  if (const auto* asked = std::get_if<Damaged>(&request)) return record_damage(*asked, reply);
  if (const auto* asked = std::get_if<NoteTroubles>(&request)) return record_troubles(*asked, reply);
  if (const auto* asked = std::get_if<Fetch>(&request)) return mirror_.fetch(*asked, reply);
  if (const auto* asked = std::get_if<Upload>(&request)) return upload(*asked, reply);
  if (const auto* asked = std::get_if<Transfer>(&request)) return transfers_.start(*asked, reply);
  if (const auto* asked = std::get_if<Remove>(&request)) {
    pruner_.request_removal(asked->ids);
    persister_.settle();
    return reply(Done{});
  }
  fail(ErrorCode::invalid_argument, "that message is not a request");
}

void Run::flush(const protocol::Flush& request, const Reply& reply) {
  const Until until = request.unless_stalled ? Until::stalled : request.tidy ? Until::tidy : Until::durable;
  persister_.when_settled(request.sequence, until, reply.when_settled());
}

void Run::begin(const protocol::Begin& request, const Reply& reply) {
  const auto attempt = std::make_shared<protocol::AttemptKey>();
  if (request.after_attempt != 0) journal_.write_now();
  lease_.submit(
      [request, attempt, deleter = pruner_.deleter_of(trainer_.attempt().number),
       wall_s = services_.wall_s](RunLease& lease) {
        run_with_room([&] { lease.begin(request, wall_s()); }, deleter, [] { return true; });
        *attempt = lease.attempt();
      },
      [this, attempt, reply](const std::exception_ptr& error) {
        if (error) return reply.done_or(error);
        if (is_owned_by(*reply.peer) && trainer_.attempt() != *attempt) {
          trainer_.set_attempt(*attempt);
          lease_.renew_soon();
          if (trainer_.is_open()) trainer_.control().skipped_below_step = 0;
        }
        target_.deleting_attempt = std::max(target_.deleting_attempt, attempt->number);
        persister_.retry_now();
        mirror_.claim_for(*attempt);
        keep_ring();
        reply(protocol::Begun{*attempt});
      });
}

void Run::record_damage(const protocol::Damaged& request, const Reply& reply) {
  lease_.submit(
      [disk = target_.disk, request](RunLease&) {
        for (const std::string& pack : request.packs) mark_damaged(*disk, pack);
      },
      [reply](const std::exception_ptr& error) { reply.done_or(error); });
}

void Run::record_troubles(const protocol::NoteTroubles& request, const Reply& reply) {
  request.troubles.validate();
  lease_.submit([request](RunLease& lease) { lease.record(request.troubles); },
                [reply](const std::exception_ptr& error) { reply.done_or(error); });
}

void Run::upload(const protocol::Upload& request, const Reply& reply) {
  // The answer also waits for local retention, which may have kept checkpoints for the upload's sake.
  const auto on_uploaded = [this, reply](const std::optional<protocol::Failure>& failure) {
    if (failure) return reply(*failure);
    persister_.when_settled(0, Until::tidy, [reply](const auto&) { reply(protocol::Done{}); });
  };
  lease_.submit(
      [request, disk = target_.disk, uuid = target_.uuid](RunLease& lease) {
        remake_attempt(*disk, uuid, lease.attempt().number);  // or the uploader takes the run for deleted
        if (request.finished_at) lease.finish(*request.finished_at);
      },
      [this, request, reply, on_uploaded, attempt = trainer_.attempt()](const std::exception_ptr& error) {
        if (error) return reply.done_or(error);
        if (request.finished_at)
          mirror_.claim_for(attempt);  // it may have saved nothing, and so sent no Begin
        mirror_.when_uploaded(on_uploaded);
      });
}

void Run::close(const protocol::Close& request, const Reply& reply) {
  const auto failure = std::make_shared<std::exception_ptr>();
  if (request.finished_at && target_.duties.writes) {
    lease_.submit([last = *request.finished_at](RunLease& lease) { lease.finish(last); },
                  [failure](const std::exception_ptr& error) { *failure = error; });
  }
  detach(request.failed);
  // The answer follows the lease's release, so that the next job can open the run at once, anywhere.
  lease_.after_queued([reply, failure] { reply.done_or(*failure); });
}

// The step that other nodes have copies of takes a slot beside the floor. Unless copies were asked for, only
// a small state gets one: a large one's steps last longer than the copying of what is not replicated.
std::uint32_t Run::wanted_slots(const protocol::Demand& demand) const {
  constexpr std::uint64_t kSmallBytes = 64 * kMiB;
  const protocol::Placement& place = target_.place;
  const std::uint32_t slots = target_.config.slots;
  if (is_copy()) return place.role == protocol::Role::copy ? 2 : std::clamp(slots, 2U, 3U);
  const bool gets_one_more =
      place.is_copied && slots == 3 && (place.copies > 0 || demand.held_bytes <= kSmallBytes);
  return gets_one_more ? slots + 1 : slots;
}

void Run::reserve(const protocol::Reserve& request, protocol::Grant grant, const Reply& reply) {
  const protocol::Grant& before = ring_.grant();
  if (!grant.shortage.empty() && (grant.slots != before.slots || grant.streams != before.streams))
    log::warning(label(), grant.streams ? ": streams its checkpoints" : ": has fewer slots", ", since ",
                 grant.shortage);
  ring_.place_on(request.numa_node);
  ring_.set_grant(std::move(grant), request.demand);
  announce_ring();
  reply(protocol::Done{});
}

void Run::announce_ring(const std::string& error) {
  if (!trainer_.is_open()) return;
  try {
    trainer_.tell(protocol::Ring{ring_.grant(), error}, ring_.descriptors());
  } catch (const SystemError& failure) {
    // Without a grant, the trainer's next save asks again.
    trainer_.tell(protocol::Ring{.error = cat("the daemon cannot hand over the ring: ", failure.what())});
  }
}

void Run::keep_ring() {
  try {
    ring_keeper_.keep(mirror_.owes());
    must_keep_ring_ = false;
  } catch (const SystemError& error) {
    if (!std::exchange(must_keep_ring_, true))
      log::warning(label(), ": cannot store its ring yet: ", error.what());
  }
}

void Run::free_ring() {
  if (is_idle()) ring_.shrink(false);
}

void Run::expire_ring() {
  persister_.give_up_superseded();
  free_ring();
}

void Run::when_settled(std::uint64_t sequence, Until until, OnSettled on_settled) {
  persister_.when_settled(
      sequence, until,
      [this, until, on_settled = std::move(on_settled)](const std::optional<protocol::Failure>& failure) {
        const bool is_moot = persister_.found_run_deleted() && (until == Until::delivered || !has_trainer());
        on_settled(is_moot ? std::nullopt : failure);
      });
}

void Run::advance(bool exiting) {
  // Nobody calls Node::on_gone for a trainer that has yet to connect to this daemon.
  if (trainer_.stage() == TrainerLink::Stage::awaited && trainer_.peer()->is_gone()) detach(true);
  if (trainer_.is_open()) {
    ring_.advance();
    timer_.advance();
    if (!exiting && !persister_.is_busy()) scrubber_.advance();
  }
  persister_.advance(exiting);
  mirror_.advance();
  transfers_.advance(exiting);
  // Once the uploads are over, the next daemon has no use for a run without slots.
  if (ring_keeper_.is_kept_for_uploads() && !mirror_.owes() && !exiting && ring_.is_empty()) keep_ring();
  if (must_keep_ring_) keep_ring();
  if (persister_.take_lease_loss()) lease_.renew_soon();
  journal_.advance(exiting);
  lease_.advance(exiting);
}

void Run::publish_progress(std::uint64_t node_progress) {
  const std::uint64_t own = ring_.progress() + persister_.progress() + (can_write() ? node_progress : 0);
  const std::uint64_t all = own + persister_.others_progress();
  // Only one rank passes on the others' progress, or two that wait for each other would never time out.
  // And writes that keep failing are no reason for the next job to wait without end.
  if (has_trainer() || !is_failing()) lease_.set_progress(target_.duties.leads_job ? all : own);
  if (trainer_.is_open()) trainer_.control().progress = all + mirror_.heartbeat() + transfers_.beats();
}

void Run::prepare_exit(bool forced) {
  if (forced) mirror_.abandon();
  if (forced) transfers_.abandon();
  persister_.set_uploads_at_exit(mirror_.is_on() && mirror_.is_serving());
}

void Run::finish_uploads(std::uint64_t owed_up_to_sequence) {
  if (has_begun_last_uploads()) return;
  if (mirror_.is_on() && owes(owed_up_to_sequence)) {
    log::error(label(),
               ": stopped waiting for the other ranks. If they commit its last snapshot later, "
               "opening the run or `ckpt push` uploads it");
  }
  mirror_.finish([this] { return persister_.durable_id(); });
}

bool Run::is_working() const {
  return lease_.is_working() || ring_.is_working() || persister_.is_working() || scrubber_.is_working() ||
         mirror_.is_working() || mirror_.owes() || transfers_.is_working();
}

std::uint64_t Run::progress() const {
  return persister_.progress() + persister_.others_progress() + mirror_.progress() + transfers_.beats();
}

std::optional<Value> Run::status() const {
  if (stage_ == Stage::unbound) return std::nullopt;
  return run_status({services_, target_, trainer_, ring_, persister_, timer_, mirror_, scrubber_});
}

}  // namespace ckptd
