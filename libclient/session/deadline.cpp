#include "libclient/session/deadline.hpp"

#include <utility>

#include "common/os/fail.hpp"
#include "common/os/system.hpp"

namespace ckptd {
namespace {

thread_local std::function<void()> hook_of_thread;

}  // namespace

void Deadline::set_hook_of_thread(std::function<void()> on_wait) { hook_of_thread = std::move(on_wait); }

Deadline::Deadline(Limits limits)
    : limits_(std::move(limits)),
      started_s_(monotonic_seconds()),
      progress_at_s_(started_s_),
      hook_at_s_(started_s_) {}

void Deadline::check(std::uint64_t progress, std::string_view what) {
  constexpr double kHookEvery_s = 0.05;
  const double now_s = monotonic_seconds();
  // A long gap means that this process was stopped itself, which says nothing about what it waits for.
  if (std::exchange(progress_, progress) != progress || now_s - hook_at_s_ > 5) progress_at_s_ = now_s;
  if (limits_.total_s && now_s - started_s_ >= *limits_.total_s) {
    fail(ErrorCode::timeout, "timed out after ", format_seconds(*limits_.total_s), " waiting for ", what,
         ". The daemon goes on");
  }
  if (now_s - progress_at_s_ > limits_.stall_s) {
    const std::string cause = limits_.explain ? limits_.explain() : "";
    fail(ErrorCode::timeout, "timed out waiting for ", what, ": there was no progress for ",
         format_seconds(limits_.stall_s), ". ",
         cause.empty()
             ? "See whether the daemon is stopped or its disk hangs (`ckpt status`), or raise ring.timeout"
             : cause);
  }
  if (now_s - hook_at_s_ < kHookEvery_s) return;
  hook_at_s_ = now_s;
  if (const auto& hook = hook_of_thread ? hook_of_thread : limits_.on_wait) hook();
}

}  // namespace ckptd
