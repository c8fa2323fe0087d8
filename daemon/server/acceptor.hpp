#pragma once

#include <optional>

#include "common/os/fd.hpp"

namespace ckptd {

// Accepts connections. A client waits out a brief lack of descriptors. If that lasts, it gets one that is
// kept in reserve, so that it can be told of the limit, and so that `ckpt stop` still works.
class Acceptor {
 public:
  // Empty on a failure, which errno then names.
  Fd accept(int listener);

 private:
  Fd reserve_;
  std::optional<double> short_since_s_;
};

}  // namespace ckptd
