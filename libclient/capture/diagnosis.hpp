#pragma once

#include <optional>
#include <string>

#include "libclient/session/session.hpp"

namespace ckptd {

// Says which of this rank's tensors turned non-finite first, or else moved most, around the step at which
// trouble showed. It compares the snapshots in the ring, of the open attempt and its `parent`, and is empty
// unless there are two.
std::string diagnose(Session& session, std::int64_t step, const std::optional<CheckpointId>& parent,
                     unsigned threads);

}  // namespace ckptd
