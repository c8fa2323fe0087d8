#pragma once

// Reading a live run's states from another process, as an evaluator does.

#include "ckptd/checkpointer.hpp"

namespace ckptd {

class RunFollower;

struct FollowOptions {
  std::vector<std::string> keys;  // path prefixes such as "model"; empty means all
  Timeout timeout;                // for each state; without one, `next` waits for as long as it takes
  std::function<Tensor(const Value& like)> allocate;   // as in RestoreOptions
  std::function<void(const std::string&)> on_warning;  // these two are as in Options
  std::function<void()> on_wait;
};

// For one thread at a time. Neither its pace nor its death affects the job.
class CKPTD_API Follower {
 public:
  Follower(Follower&& other) noexcept;
  Follower& operator=(Follower&& other) noexcept;
  ~Follower();

  // The newest state, once there is one after the last that this returned. Empty after a finished run's last.
  // It may be called again after it has thrown.
  std::optional<Restored> next();
  // The same, but it fills the tensors of `into` in place, with only the chunks that have changed, and
  // replaces its other values. Tensors on a GPU must not be written between two calls.
  std::optional<Restored> next(Value& into);

 private:
  friend Follower follow(const std::filesystem::path& directory, FollowOptions options);
  Follower(std::unique_ptr<RunFollower> run, RestoreOptions options);
  std::optional<Restored> wait(const Value* into);

  std::unique_ptr<RunFollower> run_;
  RestoreOptions options_;
};

// States come from the ring where this node's daemon holds all that is asked for, and otherwise from disk.
// The run need not exist yet. It starts no daemon and writes nothing.
CKPTD_API Follower follow(const std::filesystem::path& directory, FollowOptions options = {});

}  // namespace ckptd
