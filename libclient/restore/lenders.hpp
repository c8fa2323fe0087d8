#pragma once

#include <optional>
#include <vector>

#include "libclient/session/session.hpp"

namespace ckptd {

// Points the snapshot's borrowed chunks at the memory of the ranks on this node that hold them. Returns the
// slots that must still hold their snapshots once it has been read, or nothing if some chunk is not there.
std::optional<std::vector<SlotView>> resolve_borrowed(Session& session, Snapshot& snapshot);

}  // namespace ckptd
