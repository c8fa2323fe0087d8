#pragma once

// A ring as a trainer maps it.

#include <memory>
#include <vector>

#include "common/ipc/protocol.hpp"
#include "common/ipc/slot.hpp"
#include "libclient/cuda/memory.hpp"

namespace ckptd {

struct RingView {
  std::vector<std::shared_ptr<Slot>> slots;
  Segments segments;
  protocol::Grant grant;

  // Makes these its slots and segments. Returns those that it had not mapped yet.
  std::vector<std::shared_ptr<Block>> map(std::vector<Fd> fds);
  [[nodiscard]] std::vector<std::shared_ptr<Block>> blocks() const;
  // Whether the daemon has made all of the pool that it has granted.
  [[nodiscard]] bool has_whole_pool() const {
    return serving_bytes(segments, grant.pool_bytes) >= grant.pool_bytes;
  }
};

// For a block that a RingView has mapped.
cuda::Pins& pins_of(Block& block);

}  // namespace ckptd
