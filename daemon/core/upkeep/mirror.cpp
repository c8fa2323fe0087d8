#include "daemon/core/upkeep/mirror.hpp"

#include <cmath>

#include "daemon/core/base/log.hpp"
#include "remote/fetch.hpp"

namespace ckptd {
namespace {

constexpr double kLongestBackOff_s = 60;
constexpr const char* kNoRemote = "the daemon was restarted with a config that has no remote for this run";
constexpr const char* kGaveUp = ": gave up its upload. Opening the run, or `ckpt push`, resumes it";
constexpr int kTriesForWaiters = 2;
constexpr std::size_t kMostUploadWaiters = 16;
// So that rank 0 can tell the other ranks that it is still at it.
constexpr double kFetchAnswer_s = 1;

remote::Context site_of(const Persister::Target& target, const Fd& directory, const std::string& run_id,
                        remote::Monitor& monitor) {
  return {target.disk, directory.get(), target.config.remote, run_id, target.config.disk.umask, monitor};
}

// From the catalog, so it needs no remote.
remote::Backlog known_backlog(const Persister::Target& target, std::map<CheckpointId, Entry> local,
                              const std::set<CheckpointId>& corrupt) {
  Catalog catalog = Catalog::read(*target.disk).value_or(Catalog{});
  catalog.retention = target.config.remote_retention();
  auto marks = read_all_marks(*target.disk);
  for (auto& [id, entry] : local) entry.marks = marks[id];
  return remote::Backlog::of(std::move(local), catalog, corrupt);
}

}  // namespace

void Mirror::aim(std::shared_ptr<const Fd> directory, const std::string& run_id) {
  Persister::Target& target = persister_.target;
  const std::string url = target.rank == 0 && !run_id.empty() ? target.config.remote.url : "";
  if (url != url_ || run_id != run_id_) {
    monitor_->cancelled = true;
    monitor_ = std::make_shared<remote::Monitor>();
    shared_ = std::make_shared<Shared>();
    uploader_ = std::make_shared<remote::Uploader>();
    failure_.reset();
    due_ = false;
  }
  directory_ = std::move(directory);
  url_ = url;
  run_id_ = run_id;
  attempt_.reset();
  retry_at_s_ = 0;
  if (!is_on()) return;
  target.spare = [shared = shared_](auto&&... arguments) { spare(*shared, arguments...); };
  wake();
}

void Mirror::spare(Shared& shared, const Persister::Target& target, const History& history,
                   std::vector<CheckpointId>& removals) {
  std::unique_lock lock(shared.mutex);
  const std::set<CheckpointId> corrupt = shared.corrupt;
  lock.unlock();  // the core must not wait for the disk
  remote::Backlog backlog = known_backlog(target, history.entries, corrupt);
  const std::size_t planned = removals.size();
  lock.lock();
  const auto lost = backlog.defer_removals(removals, target.config.remote.max_backlog, shared.under_way);
  shared.backlog = std::move(backlog);
  shared.spared = shared.spared || removals.size() < planned;
  shared.lost += lost.size();
  lock.unlock();
  if (lost.empty()) return;
  auto left = history.entries;
  for (const CheckpointId& id : lost) {
    left.erase(id);
    log::warning(target.label, ": step ", id.step, " is removed before it reached the remote, since ",
                 target.config.remote.max_backlog,
                 " later ones wait too. Raise remote.max_backlog to keep more");
  }
  backlog = known_backlog(target, std::move(left), corrupt);
  lock.lock();
  shared.backlog = std::move(backlog);
}

void Mirror::begin(const protocol::AttemptKey& attempt) {
  attempt_ = {attempt.number, attempt.nonce};
  wake();
}

void Mirror::wake() {
  if (is_on()) (last_ ? left_some_ : due_) = true;
}

void Mirror::advance() {
  if (due_ && !uploading_ && services_.now_s() >= retry_at_s_) start_step();
  answer_fetch();
}

void Mirror::start_step() {
  due_ = false;
  uploading_ = true;
  remote::Uploader::StepOptions options{.attempt = attempt_, .last = last_};
  if (attempt_) options.retention = persister_.target.config.remote_retention();
  options.on_plan = [shared = shared_](const remote::Backlog& backlog,
                                       const std::optional<CheckpointId>& next) {
    const std::lock_guard lock(shared->mutex);
    shared->backlog = backlog;
    shared->under_way = next;
  };
  options.is_restoring = [shared = shared_] {
    const std::lock_guard lock(shared->mutex);
    shared->mend_put_off = shared->mend_put_off || shared->fetches > 0;
    return shared->fetches > 0;
  };
  const auto step = std::make_shared<remote::Uploader::Step>();
  services_.background(
      [step, options, target = persister_.target, directory = directory_, run_id = run_id_,
       monitor = monitor_, uploader = uploader_, shared = shared_] {
        try {
          remote::Context context = site_of(target, *directory, run_id, *monitor);
          *step = uploader->step(context, options);
        } catch (const Error&) {
          if (!monitor->cancelled)
            options.on_plan(
                known_backlog(target, History::read(*target.disk).entries, uploader->corrupt_ids()), {});
          throw;
        }
        const std::lock_guard lock(shared->mutex);
        shared->corrupt = uploader->corrupt_ids();
      },
      [this, step, monitor = monitor_, began_at_s = services_.now_s()](const std::exception_ptr& error) {
        uploading_ = false;
        if (monitor->cancelled) return;
        error ? on_failure(error) : on_step(*step, services_.now_s() - began_at_s);
      });
}

void Mirror::on_step(const remote::Uploader::Step& step, double took_s) {
  const std::string& label = persister_.target.label;
  if (std::exchange(failures_in_a_row_, 0) > 0) log::info(label, ": the remote works again");
  failure_.reset();
  tries_left_ = kTriesForWaiters;
  for (const std::string& warning : step.warnings) log::warning(label, ": ", warning);
  for (const std::string& pack : step.mended) log::info(label, ": mended pack ", pack, " from the remote");
  if (step.uploaded) {
    ++uploads_;
    log::info(label, ": step ", step.uploaded->step, " is on the remote: sent ", format_bytes(step.bytes),
              " in ", format_seconds(took_s));
  }
  if (!step.done) {
    due_ = true;
    return;
  }
  if (!step.newest_fault.empty()) failure_ = {ErrorCode::corrupt, step.newest_fault};
  std::unique_lock lock(shared_->mutex);
  const bool spared = std::exchange(shared_->spared, false);
  lock.unlock();
  if (spared && !last_) persister_.retain();
  if (!due_) answer_waiters();
}

void Mirror::on_failure(const std::exception_ptr& error) {
  bool hopeless = false;
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    hopeless = dynamic_cast<const remote::Refusal*>(&thrown) != nullptr;
  }
  if (hopeless && due_) return;  // it was woken meanwhile, perhaps by a new job that fares better
  const protocol::Failure failure = protocol::failure_from(error);
  ++failures_;
  // An outage is logged less and less often.
  if (++failures_in_a_row_; (failures_in_a_row_ & (failures_in_a_row_ - 1)) == 0)
    log::error(persister_.target.label, ": ", failure.message, hopeless ? "" : ". The daemon goes on trying");
  failure_ = failure;
  const bool awaited = !waiters_.empty() || last_;
  // A stall has used up a waiter's patience by itself.
  const bool again = awaited && !hopeless && failure.code != ErrorCode::timeout && --tries_left_ > 0;
  due_ = again || (!hopeless && !last_);
  retry_at_s_ =
      services_.now_s() + (again ? 0.5 : std::min(kLongestBackOff_s, std::ldexp(0.5, failures_in_a_row_)));
  if (again) return;
  if (last_) log::error(persister_.target.label, kGaveUp);
  answer_waiters();
}

void Mirror::answer_waiters() {
  if (left_some_) return;  // they ask the next daemon
  for (const Persister::Outcome& outcome : std::exchange(waiters_, {})) {
    if (failure_) {
      outcome(failure_);
    } else {
      persister_.when_settled(0, Persister::Until::tidy, [outcome](const auto&) { outcome(std::nullopt); });
    }
  }
}

void Mirror::when_uploaded(Persister::Outcome outcome) {
  if (!is_on()) return outcome(protocol::Failure{ErrorCode::invalid_argument, kNoRemote});
  if (waiters_.size() == kMostUploadWaiters) waiters_.erase(waiters_.begin());  // its trainer is long gone
  waiters_.push_back(std::move(outcome));
  tries_left_ = kTriesForWaiters;
  retry_at_s_ = 0;
  if (!is_leaving()) wake();  // pins may have changed unannounced
}

void Mirror::leave() {
  if (has_left()) return;
  cancel_fetch();
  if (!is_on()) {
    last_.emplace();
    return;
  }
  // Any rank may have made the last commit, without this one's hearing of it.
  struct Newest {
    CheckpointId id;
    bool waits = false;
  };
  const auto newest = std::make_shared<Newest>();
  finding_last_ = true;
  services_.background(
      [newest, disk = persister_.target.disk] {
        if (const auto record = newest_record(*disk))
          *newest = {record->id, !Catalog::read(*disk).value_or(Catalog{}).whole.contains(record->id)};
      },
      [this, newest](const std::exception_ptr&) {
        finding_last_ = false;
        if (last_) return;  // it was abandoned meanwhile
        last_ = std::max(newest->id, persister_.durable ? persister_.durable->id : CheckpointId{});
        due_ = due_ || newest->waits;
        tries_left_ = kTriesForWaiters;
        retry_at_s_ = 0;
      });
}

void Mirror::abandon() {
  if ((due_ || uploading_) && !monitor_->cancelled) log::error(persister_.target.label, kGaveUp);
  if (!last_) last_.emplace();
  cancel_fetch();
  left_some_ = true;
  due_ = false;
  monitor_->cancelled = true;
}

void Mirror::fetch(const protocol::Fetch& request, const Reply& reply) {
  if (!is_on()) fail(ErrorCode::invalid_argument, kNoRemote);
  if (!has_left() && (!fetch_ || fetch_->token != request.token)) start_fetch(request);
  fetch_reply_ = reply;
  fetch_asked_at_s_ = services_.now_s();
}

void Mirror::start_fetch(const protocol::Fetch& request) {
  cancel_fetch();
  const auto job = std::make_shared<Fetch>();
  const auto fetched = std::make_shared<remote::Fetched>();
  job->token = request.token;
  fetch_ = job;
  {
    const std::lock_guard lock(shared_->mutex);
    ++shared_->fetches;
  }
  fetches_.push(
      [job, fetched, id = request.id, target = persister_.target, directory = directory_, run_id = run_id_] {
        remote::Context context = site_of(target, *directory, run_id, job->monitor);
        *fetched = remote::fetch(context, remote::survey(context), id);
      },
      [this, job, fetched, id = request.id, shared = shared_](const std::exception_ptr& error) {
        {
          const std::lock_guard lock(shared->mutex);
          if (--shared->fetches == 0 && std::exchange(shared->mend_put_off, false)) wake();
        }
        if (error) {
          job->answer = protocol::failure_from(error);
          return;
        }
        job->answer = protocol::Fetched{fetched->is_new, fetched->files > 0};
        log::info(persister_.target.label, ": fetched ", format_bytes(fetched->bytes), " of step ", id.step,
                  " from the remote");
      });
}

void Mirror::answer_fetch() {
  if (!fetch_reply_) return;
  const bool over = fetch_ && fetch_->answer;
  if (!over && services_.now_s() - fetch_asked_at_s_ < kFetchAnswer_s) return;
  const Reply reply = *std::exchange(fetch_reply_, std::nullopt);
  reply(over ? *fetch_->answer : protocol::Retry{"it is being fetched"});
}

void Mirror::cancel_fetch() {
  if (const auto job = std::exchange(fetch_, nullptr)) job->monitor.cancelled = true;
}

std::uint64_t Mirror::progress() const {
  return monitor_->progress + (fetch_ ? fetch_->monitor.progress.load() : 0);
}

std::uint64_t Mirror::heartbeat() const {
  return (waiters_.empty() ? 0 : monitor_->beats.load()) + (fetch_ ? fetch_->monitor.beats.load() : 0);
}

Value Mirror::status() const {
  if (!is_on()) return {};
  const std::lock_guard lock(shared_->mutex);
  const remote::Backlog& backlog = shared_->backlog;
  return Dict{{"url", remote::shown_url(remote::run_url(url_, run_id_))},
              {"step", backlog.newest_there ? Value(backlog.newest_there->step) : Value()},
              {"busy", owes()},
              {"backlog", backlog.waiting.size()},
              {"backlog_bytes", backlog.bytes},
              {"lag_seconds",
               backlog.waiting.empty() ? 0.0 : std::max(0.0, services_.wall_s() - backlog.oldest_time)},
              {"uploads", uploads_},
              {"uploaded_bytes", monitor_->sent_bytes.load()},
              {"failures", failures_},
              {"dropped", shared_->lost},
              {"error", failure_ ? Value(failure_->message) : Value()}};
}

std::shared_ptr<remote::Monitor> Greeter::watch(std::shared_ptr<Peer> peer) {
  auto monitor = std::make_shared<remote::Monitor>();
  guests_.push_back({std::move(peer), monitor});
  return monitor;
}

void Greeter::advance(double now_s, bool cancel) {
  if (guests_.empty() || (!cancel && now_s - greeted_at_s_ < 0.5)) return;
  greeted_at_s_ = now_s;
  std::erase_if(guests_, [](const Guest& guest) { return guest.monitor.expired(); });
  for (Guest& guest : guests_) {
    const auto monitor = guest.monitor.lock();
    if (!monitor) continue;
    if (cancel || guest.peer->is_gone()) monitor->cancelled = true;
    if (const std::uint64_t beats = monitor->beats; std::exchange(guest.beats, beats) != beats)
      guest.peer->send({0, protocol::Wake{}});
  }
}

}  // namespace ckptd
