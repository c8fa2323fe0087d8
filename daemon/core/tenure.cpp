#include "daemon/core/tenure.hpp"

#include "common/json.hpp"
#include "common/system.hpp"
#include "store/files.hpp"

namespace ckptd {

void refuse_held_run(const std::string& path, const ProcessId& holder) {
  fail(ErrorCode::busy, "the run in ", in_quotes(path), " is held by a live job: ", holder.describe(),
       ". Stop that job or choose another directory. To read beside it, use `load`");
}

std::optional<protocol::Retry> Tenure::claim(double now) {
  if (request_.resume) {
    // The last daemon may have begun this trainer's next attempt, and died before it could say so.
    protocol::AttemptKey key = *request_.resume;
    if (const auto next = Attempt::read(*disk_, key.number + 1);
        next && !next->ended() && next->trainer.fields() == request_.process.fields()) {
      key = {next->number, next->nonce};
    }
    lease_ = Lease::resume(disk_, key.number, key.nonce, now);
    return std::nullopt;
  }
  const std::uint32_t newest = newest_attempt(*disk_);
  if (const auto last = Attempt::read(*disk_, newest)) {
    const Holder holder = holder_of(*disk_, *last, now, request_.process);
    const bool renewed_since = request_.seen_renewal != 0 && request_.seen_renewal != last->renewed;
    if (holder == Holder::trainer || (holder == Holder::elsewhere && renewed_since)) {
      refuse_held_run(request_.path, last->trainer);
    }
    if (holder == Holder::elsewhere)
      return protocol::Retry{cat(last->trainer.describe(), " holds its lease"), last->renewed};
    if (holder == Holder::daemon) {
      return protocol::Retry{cat("another daemon is still writing for ", last->trainer.describe()),
                             last->renewed};
    }
  }
  if (!start_attempt(newest + 1, std::nullopt, now)) return protocol::Retry{"another job is opening it"};
  return std::nullopt;
}

bool Tenure::start_attempt(std::uint32_t number, const std::optional<CheckpointId>& parent, double now) {
  auto next = Lease::begin(
      disk_, {number, random_u64(), parent, request_.process, disk_->identity().inode, now, now});
  if (!next) return false;
  auto previous = std::exchange(lease_, std::move(next));
  if (previous) previous->renew(Attempt::State::closed, now);
  return true;
}

void Tenure::begin(const protocol::Begin& request, double now) {
  const std::uint32_t number = attempt().number;
  if (request.after_attempt == number) {
    if (!start_attempt(number + 1, request.parent, now)) {
      fail(ErrorCode::busy, "another job has taken over the run in ", in_quotes(request_.path));
    }
  } else {
    lease_->set_parent(request.parent);
  }
  update_run_file([this](RunFile& run) {
    if (!request_.run_id.empty()) run.id = request_.run_id;
    if (Value settings = from_json(request_.settings); !settings.is(Value::Kind::none))
      run.settings = std::move(settings);
    run.retention = retention_;
    run.finished_at.reset();
  });
}

void Tenure::renew(Attempt::State state, double now) {
  if (!lease_) return;
  // An attempt that ends lets go of its lock, whether or not the disk takes the news.
  std::optional<Lease> ending =
      state >= Attempt::State::closed ? std::exchange(lease_, std::nullopt) : std::nullopt;
  Lease& lease = ending ? *ending : *lease_;
  if (disk_->is_deleted()) return;
  if (state == Attempt::State::live && is_superseded(*disk_, lease.attempt().number)) {
    fail(ErrorCode::busy, "another job has taken over the run in ", in_quotes(request_.path),
         ". This one can save no more");
  }
  lease.renew(state, now);
}

void Tenure::finish(const CheckpointId& last) {
  update_run_file([&last](RunFile& run) { run.finished_at = last; });
}

void Tenure::update_run_file(const std::function<void(RunFile&)>& change) {
  auto run = RunFile::read(*disk_);
  if (!run)
    fail(ErrorCode::not_found, "the run in ", in_quotes(request_.path), " was deleted while it was open");
  const std::string before = run->serialize();
  change(*run);
  if (run->serialize() != before) run->write(*disk_);
}

protocol::AttemptKey Tenure::attempt() const {
  if (!lease_) fail(ErrorCode::invalid_argument, "the run is not open");
  return {lease_->attempt().number, lease_->attempt().nonce};
}

std::vector<std::string> Tenure::changed_settings() const {
  const Value settings = from_json(request_.settings);
  const auto run = RunFile::read(*disk_);
  if (!run || settings.is(Value::Kind::none) || run->settings.is(Value::Kind::none)) return {};
  constexpr std::size_t kShown = 100;
  auto differences = json_differences(run->settings, settings);
  differences.resize(std::min(differences.size(), kShown));
  for (std::string& line : differences) line.resize(std::min(line.size(), 2 * kKiB));
  return differences;
}

bool Tenure::recognises(const SnapshotHeader& snapshot, bool durable) const {
  const auto attempt = Attempt::read(*disk_, snapshot.id.attempt);
  if (!attempt || attempt->nonce != snapshot.nonce) return false;
  const bool record_lost =
      disk_->exists(paths::witness(snapshot.id)) && !disk_->exists(paths::tombstone(snapshot.id));
  return !durable || record_lost || disk_->exists(paths::record(snapshot.id));
}

}  // namespace ckptd
