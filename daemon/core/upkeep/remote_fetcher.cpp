#include "daemon/core/upkeep/remote_fetcher.hpp"

#include <utility>

#include "daemon/core/base/log.hpp"
#include "daemon/core/upkeep/remote_context.hpp"
#include "remote/fetch.hpp"

namespace ckptd {
namespace {

// The trainer gets an answer this often, so that it can tell the other ranks that the fetch goes on.
constexpr double kFetchAnswer_s = 1;

}  // namespace

void RemoteFetcher::start(const protocol::Fetch& request) {
  if (job_ && job_->token == request.token) return;
  cancel();
  job_ = std::make_shared<Job>();
  job_->token = request.token;
  count_fetch(1);
  const auto fetched = std::make_shared<remote::Fetched>();
  strand_.push(
      [job = job_, fetched, id = request.id, target = target_] {
        remote::Context context = remote_context(target, job->monitor);
        *fetched = remote::fetch(context, remote::survey(context), id);
      },
      [this, job = job_, fetched, id = request.id](const std::exception_ptr& error) {
        count_fetch(-1);
        if (error) {
          job->answer = protocol::failure_from(error);
          return;
        }
        job->answer = protocol::Fetched{fetched->is_new, fetched->files > 0};
        log::info(target_.label, ": fetched ", format_bytes(fetched->bytes), " of step ", id.step,
                  " from the remote");
      });
}

void RemoteFetcher::count_fetch(int change) {
  Contention& contention = *contention_;
  const Lock lock(contention.mutex);
  contention.fetches += change;
  if (contention.fetches > 0 || !contention.mending_has_yielded) return;
  contention.mending_has_yielded = false;
  resume_mending_();
}

std::function<bool()> RemoteFetcher::mending_must_yield() const {
  return [shared = contention_] {
    Contention& contention = *shared;
    const Lock lock(contention.mutex);
    if (contention.fetches > 0) contention.mending_has_yielded = true;
    return contention.fetches > 0;
  };
}

void RemoteFetcher::await(const Reply& reply) {
  reply_ = reply;
  asked_at_s_ = services_.now_s();
}

void RemoteFetcher::advance() {
  if (!reply_) return;
  const bool over = job_ && job_->answer;
  if (!over && services_.now_s() - asked_at_s_ < kFetchAnswer_s) return;
  const Reply reply = *std::exchange(reply_, std::nullopt);
  reply(over ? *job_->answer : protocol::Retry{"it is being fetched"});
}

void RemoteFetcher::cancel() {
  if (const auto job = std::exchange(job_, nullptr)) job->monitor.cancelled = true;
}

}  // namespace ckptd
