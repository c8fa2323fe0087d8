#include "ckptd/follow.hpp"

#include "libclient/follow/run_follower.hpp"
#include "libclient/restore/plan.hpp"

namespace ckptd {

Follower follow(const std::filesystem::path& directory, FollowOptions options) {
  Warn warn = options.on_warning ? std::move(options.on_warning) : warn_on_stderr;
  return {
      std::make_unique<RunFollower>(directory, options.timeout, std::move(warn), std::move(options.on_wait)),
      {.keys = std::move(options.keys), .allocate = std::move(options.allocate)}};
}

Follower::Follower(std::unique_ptr<RunFollower> run, RestoreOptions options)
    : run_(std::move(run)), options_(std::move(options)) {}
Follower::Follower(Follower&& other) noexcept = default;
Follower& Follower::operator=(Follower&& other) noexcept = default;
Follower::~Follower() = default;

std::optional<Restored> Follower::wait(const Value* into) {
  if (!run_) fail(ErrorCode::invalid_argument, "this Follower has been moved");
  while (true) {
    auto restored = run_->try_next(into, options_);
    if (restored || run_->is_over()) return restored;
  }
}

std::optional<Restored> Follower::next() { return wait(nullptr); }

std::optional<Restored> Follower::next(Value& into) {
  auto restored = wait(&into);
  if (!restored) return std::nullopt;
  fill_skipped(restored->state, into);
  into = restored->state;
  return restored;
}

}  // namespace ckptd
