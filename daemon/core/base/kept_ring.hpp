#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/ipc/protocol.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

// All that a daemon needs to take over another's ring, whether or not the trainer lives.
struct KeptRing {
  enum class Trainer : std::uint8_t { attached, crashed, closed };

  struct Note {
    std::uint64_t key = 0;
    protocol::Open request;    // its `resume` names the attempt
    std::string id;            // of the run, even if the request has none
    std::uint64_t device = 0;  // of the directory
    std::uint64_t inode = 0;
    std::uint32_t deleting_attempt = 0;  // as in RunTarget
    Trainer trainer = Trainer::attached;
    CKPTD_FIELDS(key, request, id, device, inode, deleting_attempt, trainer)
  } note;
  std::shared_ptr<const Fd> directory;
  std::shared_ptr<const Fd> pidfd;  // may be null
  std::vector<Fd> slots;            // and segments. None: the ring is gone
  bool uploads = false;             // it has uploads left, so the run is kept even without slots
};

}  // namespace ckptd
