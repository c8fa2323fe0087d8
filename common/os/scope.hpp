#pragma once

#include <utility>

namespace ckptd {

// Runs `action` when the scope is left, however that happens.
template <class Action>
class AtScopeExit {
 public:
  explicit AtScopeExit(Action action) : action_(std::move(action)) {}
  AtScopeExit(const AtScopeExit&) = delete;
  AtScopeExit& operator=(const AtScopeExit&) = delete;
  ~AtScopeExit() { action_(); }

 private:
  Action action_;
};

}  // namespace ckptd
