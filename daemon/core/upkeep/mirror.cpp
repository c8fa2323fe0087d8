#include "daemon/core/upkeep/mirror.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/os/assert.hpp"
#include "daemon/core/base/log.hpp"
#include "daemon/core/upkeep/remote_context.hpp"

namespace ckptd {
namespace {

constexpr double kLongestBackOff_s = 60;
constexpr const char* kNoRemote = "the daemon was restarted with a config that has no remote for this run";
constexpr const char* kGaveUp = ": gave up its upload. Opening the run, or `ckpt push`, resumes it";
constexpr int kTriesForWaiters = 2;
constexpr std::size_t kMostUploadWaiters = 16;

bool is_refusal(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return dynamic_cast<const remote::Refusal*>(&thrown) != nullptr;
  }
}

}  // namespace

Mirror::Mirror(const Services& services, const RunTarget& target, Pruner& pruner)
    : services_(services),
      target_(target),
      pruner_(pruner),
      fetcher_(services, target, [this] { wake(); }),
      last_finder_(services) {}

bool Mirror::applies_to(const Config& config, const Duties& duties, const std::string& remote_id) {
  return duties.mirrors && !remote_id.empty() && !config.remote.url.empty();
}

void Mirror::enter(Stage stage) {
  CKPTD_ASSERT(stage > stage_ || (stage == stage_ && stage == Stage::handing_over));
  stage_ = stage;
}

void Mirror::set_due(bool due) {
  if (is_running()) {
    step_ = due ? Step::running_and_due : Step::running;
  } else {
    step_ = due ? Step::due : Step::none;
  }
}

void Mirror::retry_at_once() {
  tries_left_ = kTriesForWaiters;
  retry_at_s_ = 0;
}

void Mirror::follow_target() {
  const std::string url =
      applies_to(target_.config, target_.duties, target_.remote_id) ? target_.config.remote.url : "";
  if (url != url_ || target_.remote_id != remote_id_) {
    url_ = url;
    remote_id_ = target_.remote_id;
    monitor_->cancelled = true;
    monitor_ = std::make_shared<remote::Monitor>();
    backlog_ = std::make_shared<UploadBacklog>();
    uploader_ = std::make_shared<remote::Uploader>();
    failure_.reset();
    set_due(false);
  }
  claim_.reset();
  retry_at_s_ = 0;
  pruner_.set_backlog(is_on() && !target_.place.own_disks ? backlog_ : nullptr);
  wake();
}

void Mirror::claim_for(const protocol::AttemptKey& attempt) {
  claim_ = {attempt.number, attempt.nonce};
  wake();
}

void Mirror::wake() {
  if (!is_on()) return;
  knows_last() ? enter(Stage::handing_over) : set_due(true);
}

void Mirror::advance() {
  if (step_ == Step::due && services_.now_s() >= retry_at_s_) start_step();
  fetcher_.advance();
}

void Mirror::start_step() {
  CKPTD_ASSERT(step_ == Step::due && is_on());
  step_ = Step::running;
  remote::Uploader::StepOptions options{.attempt = claim_, .is_restoring = fetcher_.mending_must_yield()};
  options.node = {target_.place.node_ranks, target_.world_size};
  options.sends_notes_only = target_.place.own_disks;
  if (knows_last()) options.last = last_;
  if (claim_) options.retention = target_.config.remote_retention();
  options.on_plan = [backlog = backlog_](const remote::Backlog& found,
                                         const std::optional<CheckpointId>& next) {
    backlog->set_plan(found, next);
  };
  const auto step = std::make_shared<remote::Uploader::Step>();
  services_.background(
      [step, options, target = target_, monitor = monitor_, uploader = uploader_, backlog = backlog_] {
        try {
          remote::Context context = remote_context(target, *monitor);
          *step = uploader->step(context, options);
        } catch (const Error&) {
          if (!monitor->cancelled && !options.sends_notes_only)
            backlog->plan_from_catalog(target, uploader->corrupt_ids());
          throw;
        }
        backlog->set_corrupt(uploader->corrupt_ids());
      },
      [this, step, monitor = monitor_, began_at_s = services_.now_s()](const std::exception_ptr& error) {
        CKPTD_ASSERT(is_running());
        step_ = is_due() ? Step::due : Step::none;
        if (monitor->cancelled) return;
        error ? on_step_failed(error) : on_step_done(*step, services_.now_s() - began_at_s);
      });
}

void Mirror::on_step_done(const remote::Uploader::Step& step, double took_s) {
  const std::string& label = target_.label;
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
  if (!step.done) return set_due(true);
  if (!step.newest_fault.empty()) failure_ = {ErrorCode::corrupt, step.newest_fault};
  // What local retention kept for the upload's sake can go now.
  if (backlog_->take_deferred() && !knows_last()) pruner_.request_retention();
  if (!is_due()) answer_waiters();
}

void Mirror::on_step_failed(const std::exception_ptr& error) {
  const bool hopeless = is_refusal(error);
  if (hopeless && is_due()) return;  // a new job may have opened the run meanwhile, and may not be refused
  const protocol::Failure failure = protocol::failure_from(error);
  ++failures_;
  // An outage is logged less and less often.
  if (++failures_in_a_row_; (failures_in_a_row_ & (failures_in_a_row_ - 1)) == 0)
    log::error(target_.label, ": ", failure.message, hopeless ? "" : ". The daemon goes on trying");
  failure_ = failure;
  // A waiting trainer, or an exit, gets a quick second try. Not after a timeout, which took long enough.
  const bool awaited = !waiters_.empty() || knows_last();
  const bool again = awaited && !hopeless && failure.code != ErrorCode::timeout && --tries_left_ > 0;
  set_due(again || (!hopeless && !knows_last()));
  retry_at_s_ =
      services_.now_s() + (again ? 0.5 : std::min(kLongestBackOff_s, std::ldexp(0.5, failures_in_a_row_)));
  if (again) return;
  if (knows_last()) log::error(target_.label, kGaveUp);
  answer_waiters();
}

void Mirror::answer_waiters() {
  if (stage_ == Stage::handing_over) return;  // they will ask the next daemon
  for (const OnSettled& waiter : std::exchange(waiters_, {})) waiter(failure_);
}

void Mirror::when_uploaded(OnSettled on_settled) {
  if (!is_on()) return on_settled(protocol::Failure{ErrorCode::invalid_argument, kNoRemote});
  if (waiters_.size() == kMostUploadWaiters) waiters_.erase(waiters_.begin());  // its trainer is long gone
  waiters_.push_back(std::move(on_settled));
  retry_at_once();
  if (!is_finishing()) wake();  // `ckpt pin` changes the directory without telling the daemon
}

void Mirror::fetch(const protocol::Fetch& request, const Reply& reply) {
  if (!is_on()) fail(ErrorCode::invalid_argument, kNoRemote);
  if (is_serving()) fetcher_.start(request);
  fetcher_.await(reply);
}

void Mirror::finish(std::function<CheckpointId()> newest_durable) {
  CKPTD_ASSERT(is_serving());
  fetcher_.cancel();
  if (!is_on()) return enter(Stage::finishing);
  enter(Stage::finding_last);
  // Another rank may have made the last commit without this one's hearing of it, so the disk is asked.
  struct Newest {
    CheckpointId id;
    bool needs_upload = false;
  };
  const auto newest = std::make_shared<Newest>();
  last_finder_.push(
      [newest, disk = target_.disk] {
        if (const auto record = newest_record(*disk))
          *newest = {record->id, !Catalog::read(*disk).value_or(Catalog{}).whole.contains(record->id)};
      },
      [this, newest, newest_durable = std::move(newest_durable)](const std::exception_ptr&) {
        if (stage_ != Stage::finding_last) return;  // it was abandoned meanwhile
        enter(Stage::finishing);
        last_ = std::max(newest->id, newest_durable());
        if (newest->needs_upload && is_on()) set_due(true);
        retry_at_once();
      });
}

void Mirror::abandon() {
  if (step_ != Step::none && !monitor_->cancelled) log::error(target_.label, kGaveUp);
  enter(Stage::handing_over);
  fetcher_.cancel();
  set_due(false);
  monitor_->cancelled = true;
}

bool Mirror::is_working() const { return is_running() || last_finder_.is_working() || fetcher_.is_working(); }

std::uint64_t Mirror::heartbeat() const {
  return (waiters_.empty() ? 0 : monitor_->beats.load()) + fetcher_.beats();
}

Value Mirror::status() const {
  if (!is_on()) return {};
  const auto [backlog, dropped] = backlog_->summary();
  return Dict{{"url", remote::shown_url(remote::run_url(url_, remote_id_))},
              {"step", backlog.newest_there ? Value(backlog.newest_there->step) : Value()},
              {"busy", owes()},
              {"backlog", backlog.waiting.size()},
              {"backlog_bytes", backlog.bytes},
              {"lag_seconds",
               backlog.waiting.empty() ? 0.0 : std::max(0.0, services_.wall_s() - backlog.oldest_time)},
              {"uploads", uploads_},
              {"uploaded_bytes", monitor_->sent_bytes.load()},
              {"failures", failures_},
              {"dropped", dropped},
              {"error", failure_ ? Value(failure_->message) : Value()}};
}

}  // namespace ckptd
